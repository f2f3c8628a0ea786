"""What kind of thing a Python value is, and whose code it belongs to."""

import functools
import re
import sys
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from typing import Any

import numpy as np
import torch

CONSTANTS = (
    type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), re.Pattern,
    types.CodeType, types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType,
    types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType,
    type(vars(namedtuple("Pair", "field"))["field"]),
)  # fmt: skip
CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)
WRAPPERS = (tuple, frozenset, slice, functools.partial, property, staticmethod, classmethod, types.MappingProxyType)
METHODS = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)

_HIDES_STATE = (torch.Generator, torch.ScriptObject, torch.ScriptMethod)
_IMMUTABLE_TYPE = 1 << 8  # a flag that only types written in C have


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
