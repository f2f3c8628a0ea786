"""All that some code can reach, from the objects that it was given and from the globals that it names.

An attribute is followed if any of the code that ran mentions its name. A list, a dict or a set is followed whole.
"""

import builtins
import functools
import gc
import random
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterable, Iterator
from dis import opmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .graph import CannotCapture
from .python_state import MISSING, Namespace, PythonState

MOST_VALUES, MOST_HOST_BYTES = 200_000, 2**20  # looking at more in every step would cost what a graph saves
GRADIENT_SETTINGS = ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")

# With one of these, code can reach an attribute without naming it.
_REFLECTION = frozenset({"getattr", "setattr", "hasattr", "vars", "__dict__", "attrgetter", "methodcaller"})
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]

CONSTANTS = (
    type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), re.Pattern,
    types.CodeType, types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType,
    types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType,
    type(vars(namedtuple("Pair", "field"))["field"]),
)  # fmt: skip
CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)
WRAPPERS = (tuple, frozenset, slice, functools.partial, property, staticmethod, classmethod, types.MappingProxyType)
METHODS = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)

_HOOK_TABLES = ("._forward_hooks", "._forward_pre_hooks", "._backward_hooks", "._backward_pre_hooks")
# Of a layer's hooks, and so they change only together with those tables.
_HOOK_SETTINGS = ("._forward_hooks_with_kwargs", "._forward_pre_hooks_with_kwargs", "._forward_hooks_always_called")
_HIDES_STATE = (torch.Generator, torch.ScriptObject, torch.ScriptMethod)
_IMMUTABLE_TYPE = 1 << 8  # a flag that only types written in C have


class Reach:
    """It is told of each function just before that runs. So `state` has every value as it was before any change."""

    def __init__(self, roots: Iterable[object], apart: Iterable[object], with_gradients: bool) -> None:
        self.state = PythonState()
        self.tensors: dict[int, str] = {}  # the label of each tensor, by its id
        self.storages: set[int] = set()  # the addresses of those on a GPU
        self._with_gradients, self._host_bytes = with_gradients, 0
        self._names = _Names()
        # A draw from a global generator is noticed anyway, and `follow_imports` stands for `sys.modules`.
        self._seen = {id(each): each for each in (*apart, *_GLOBAL_GENERATORS, sys.modules)}
        self._waiting: list[tuple[Any, str]] = []  # values to enter, with their labels
        self._modules: dict[int, Namespace] = {}  # by the id of their globals
        self._searched: list[Namespace] = []  # of what was reached as an object, and not only as some code's globals
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)  # by the id of their code
        self._ran: dict[tuple[int, int], types.CodeType] = {}  # by the ids of the code and its globals
        self._nested: set[int] = set()  # the ids of the code that ran, and of the functions that it defines
        self._imported: set[str] = set()  # what may be the last part of the name of a module that the code imports
        self.add(roots)

    def add(self, roots: Iterable[object]) -> None:
        self._waiting += [(root, type(root).__name__) for root in roots]
        self._walk()

    def has_reached(self, code: types.CodeType) -> bool:
        """Whether its function's closure and defaults are known."""
        self._mention({code.co_name}, self._names.mentioned)  # Python and C++ call some methods that no code names
        self._walk()
        return id(code) in self._functions or id(code) in self._nested

    def is_about_to_run(self, code: types.CodeType, module: dict[str, Any], trusted: bool) -> None:
        """`trusted` code, such as PyTorch's, reads no attribute of the user's without naming it."""
        if (id(code), id(module)) in self._ran:
            return
        self._ran[id(code), id(module)] = code
        self._nested |= {id(code), *(id(each) for each in code.co_consts if isinstance(each, types.CodeType))}
        names = {*code.co_names, *_strings(code.co_consts)}
        self._mention(names, self._names.mentioned)
        for name in code.co_names:  # and not the names in other code, which could not mean these globals
            self._follow(self._namespace_of(module), name)
        for function in self._functions.get(id(code), ()):
            self._enter_closure(function)
        if not trusted:
            self._mention(names, self._names.by_the_user)
            for name in (names & vars(builtins).keys()) - module.keys():
                self._follow(self._namespace_of(vars(builtins)), name)
            if not self._names.are_all and not _REFLECTION.isdisjoint(code.co_names):
                self._mention_all()
            if _imports(code):
                self._imported |= {*names, module.get("__package__") or ""} - {""}
                self.follow_imports()
        self._walk()

    def follow_imports(self) -> None:
        """Those inside functions. Call it again at the end, when they have all been loaded."""
        if self._imported:
            endings = tuple(f".{name}" for name in self._imported)
            relative = [name for name in sys.modules if name.endswith(endings) and not is_library(name)]
            self.add(sys.modules[name] for name in [*(self._imported & sys.modules.keys()), *relative])

    # Names

    def _mention(self, names: set[str], known: set[str]) -> None:
        new = names - known
        known |= new
        if new:
            for namespace in self._searched:
                for name in new & namespace.table.keys():
                    self._follow(namespace, name)

    def _mention_all(self) -> None:
        self._names.are_all = True
        for namespace in self._searched:
            for name in filter(namespace.is_read, namespace.table.keys() - self._names.mentioned):
                self._follow(namespace, name)

    def _follow(self, namespace: Namespace, name: str) -> None:
        value = namespace.table.get(name, MISSING)
        is_torch_s_own = isinstance(namespace, _OfTorch) and not namespace.is_read(name)
        if name not in namespace.watched and (not is_torch_s_own or _can_be_patched(name, value)):
            self.state.watch_name(namespace, name)
            self._waiting.append((value, f"{namespace.label}.{name}"))

    def _search(self, namespace: Namespace) -> None:
        self._searched.append(namespace)
        self.state.watch_for_new_names(namespace)
        for name in list(namespace.table):
            if name in self._names.mentioned or namespace.is_read(name):
                self._follow(namespace, name)

    def _namespace_of(self, module: dict[str, Any]) -> Namespace:
        if id(module) not in self._modules:
            name = module.get("__name__") or "globals"
            self._modules[id(module)] = self._namespace_of_code(None, module, name, name)
        return self._modules[id(module)]

    def _namespace_of_code(self, owner: object, table: Any, label: str, module: str) -> Namespace:
        if is_torch(module):
            return _OfTorch(owner, table, label, self._names.by_the_user.__contains__)
        is_read = self._names.mentioned.__contains__ if is_library(module) else self._names.are_read_in_code
        return Namespace(owner, table, label, is_read)

    # Objects

    def _walk(self) -> None:
        while self._waiting:
            value, label = self._waiting.pop()
            if type(value) not in CONSTANTS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._enter(value, label)
                self._require_room(label)

    def _require_room(self, label: str, host_bytes: int = 0) -> None:
        self._host_bytes += host_bytes
        if len(self.state) > MOST_VALUES or self._host_bytes > MOST_HOST_BYTES:
            raise CannotCapture(f"can reach {label}, which is too large to watch")

    def _enter(self, value: Any, label: str) -> None:
        kind = native_type(type(value))
        if issubclass(kind, type):
            self._enter_class(value)
        elif issubclass(kind, types.ModuleType):
            self._search(self._namespace_of(vars(value)))
        elif isinstance(value, functools.cached_property):  # whose lock is no state
            self._waiting.append((value.func, label))
        elif type(value) is OrderedDict and not value and label.endswith(_HOOK_TABLES + _HOOK_SETTINGS):
            if label.endswith(_HOOK_TABLES):  # every layer has these, so watch no more of them than can matter
                self.state.watch_contents(value, kind, label)
        elif not is_constant(value, kind) or type(value) is not kind:
            self._waiting += [(each, label) for each in self._native_contents(value, kind, label)]
            self._enter_attributes(value, kind)

    def _native_contents(self, value: Any, kind: type, label: str) -> Iterable[object]:
        """Watches what the part of it that is written in C holds, and returns the objects among that."""
        if kind in CONTAINERS:
            return self.state.watch_contents(value, kind, label)
        if kind in WRAPPERS:
            return gc.get_referents(value)
        if kind in METHODS:
            return _inside_method(value)
        if kind is weakref.ReferenceType:
            return [value()]
        if isinstance(value, Tensor):
            self._enter_tensor(value, label)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._require_room(label, value.nbytes)
            self.state.watch_array(value, label)
        elif kind is types.FunctionType:
            self._functions[id(value.__code__)].append(value)
            if (id(value.__code__), id(value.__globals__)) in self._ran:
                self._enter_closure(value)
        elif kind not in (object, types.SimpleNamespace) and not is_constant(value, kind):
            raise CannotCapture(f"can reach {label}, a {type(value).__name__}, whose changes can't be seen")
        return []

    def _enter_attributes(self, value: Any, kind: type) -> None:
        cls, is_function = type(value), kind is types.FunctionType
        label = value.__name__ if is_function else cls.__name__
        if cls.__dictoffset__ and not (is_function and is_torch(module_of(value))):
            self._search(Namespace(value, vars(value), label, self._names.are_read))
        if kind is object:  # these can be swapped whole
            self.state.watch_attribute(value, "__class__", f"the class of a {label}")
        if cls.__dictoffset__ and kind is object and not isinstance(value, nn.Module):
            self.state.watch_attribute(value, "__dict__", f"{label}.__dict__")
        for base in (base for base in cls.__mro__ if "__slots__" in vars(base)):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    self._follow_attribute(value, name, f"{label}.{name}")
        self._waiting.append((cls, label))

    def _follow_attribute(self, owner: object, name: str, label: str) -> None:
        self._waiting.append((self.state.watch_attribute(owner, name, label), label))

    def _enter_class(self, cls: type) -> None:
        if native_type(cls) is not cls:
            self._search(self._namespace_of_code(cls, vars(cls), cls.__name__, cls.__module__))
            self._waiting += [(base, cls.__name__) for base in (*cls.__bases__, type(cls))]

    def _enter_closure(self, function: types.FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        assigned = [(variable, cell) for variable, cell in cells if gc.get_referents(cell)]
        if is_torch(module_of(function)):  # a decorator, whose own variables the user can't change
            self._waiting += [(cell.cell_contents, name) for name, cell in assigned if _is_wrapped(cell.cell_contents)]
            return
        for variable, cell in assigned:
            self._follow_attribute(cell, "cell_contents", f"{variable} in the closure of {function.__name__}")
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._follow_attribute(function, name, f"{function.__name__}.{name}")

    def _enter_tensor(self, tensor: Tensor, label: str) -> None:
        if tensor.layout != torch.strided:
            raise CannotCapture(f"can reach {label}, a sparse tensor, whose changes can't be seen")
        self.tensors[id(tensor)] = label
        if tensor.is_cpu:
            self._require_room(label, tensor.untyped_storage().nbytes())
        else:
            self.storages.add(tensor.untyped_storage().data_ptr())
        self.state.watch_tensor(tensor, label)
        if self._with_gradients and (isinstance(tensor, nn.Parameter) or tensor.requires_grad):
            for name in GRADIENT_SETTINGS:
                self._follow_attribute(tensor, name, f"a parameter's {name}")


class _OfTorch(Namespace):
    """One of PyTorch's modules or classes. Its data is followed only where the user's code names it."""


class _Names:
    """Those that the code may read."""

    def __init__(self) -> None:
        self.mentioned: set[str] = set()
        self.by_the_user: set[str] = set()
        self.are_all = False

    def are_read(self, name: str) -> bool:
        return self.are_all or name in self.mentioned

    def are_read_in_code(self, name: str) -> bool:
        """In a class or a module of the user's, where Python keeps things of its own too."""
        return name in self.mentioned or (self.are_all and not name.startswith(("__", "_abc_")))


def _can_be_patched(name: str, value: Any) -> bool:
    """Inside PyTorch, a user may replace a function, or add a hook for all modules or all optimisers."""
    if isinstance(value, types.ModuleType):
        return is_torch(value.__name__)
    if isinstance(value, type | types.FunctionType):
        module = value.__module__ if isinstance(value, type) else module_of(value)
        return is_torch(module) or not is_library(module)
    is_hooks = isinstance(value, dict) and name.startswith("_global_")
    return is_hooks or isinstance(value, (*METHODS, functools.partial, property, staticmethod, classmethod))


def _is_wrapped(value: object) -> bool:
    return isinstance(value, nn.Module) or (callable(value) and not is_torch(type(value).__module__))


def _inside_method(method: Any) -> list[object]:
    if any(method.__self__ is generator for generator in _GLOBAL_GENERATORS):
        return []
    if isinstance(method, types.MethodType):
        return [method.__self__, method.__func__]
    return [] if getattr(method, "__module__", None) else [method.__self__]  # only a plain function has a module


def _imports(code: types.CodeType) -> bool:
    names = set(code.co_names)
    by_a_call = names >= {"sys", "modules"} or not names.isdisjoint(("import_module", "__import__"))
    return by_a_call or opmap["IMPORT_NAME"] in code.co_code[::2]


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


def native_type(cls: type) -> type:
    """The nearest of its bases that is written in C. That is `object` for an ordinary class."""
    for base in cls.__mro__:
        if base.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            return base
    return object


def is_constant(value: Any, kind: type) -> bool:
    """Whether the part of it that is written in C, its `kind`, never changes."""
    if isinstance(value, functools._lru_cache_wrapper):  # a library's cache only saves time; the user's may hold state
        return is_library(value.__module__)
    if kind is object or kind is np.ndarray or isinstance(value, _HIDES_STATE):
        return False
    if kind.__name__.startswith(("instancemethod", "PyCapsule", "pybind11_detail")):  # parts of a class in C++
        return True
    return kind in CONSTANTS or kind.__module__ in ("numpy", "typing") or is_torch(type(value).__module__)


def is_torch(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "torch"


def is_library(module: str | None) -> bool:
    """Whether it came with Python or was installed, and so is not the user's."""
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__") or ""
    return (module or "").partition(".")[0] in sys.stdlib_module_names or "-packages" in file


def module_of(function: types.FunctionType) -> str | None:
    """Where its code lies. `functools.wraps` overwrites `__module__`."""
    return function.__globals__.get("__name__")
