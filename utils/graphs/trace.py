"""One eager run, observed: which Python it runs and what that can read, and which tensors it writes.

What can't be watched is stopped before it happens, so that the run can be undone whole.
"""

import gc
import sys
import types
from collections.abc import Callable, Sequence
from inspect import CO_GENERATOR
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from heads.snapshot import Snapshot
from models.replay import Rewind

from .graph import CannotCapture, Work
from .reach import Reach, is_library, is_torch, native_type

_Result = TypeVar("_Result")
BACKUP_BYTES_ON_GPU = 16 * 2**20  # room for any statistics, but not for a second copy of the weights
HOST_RANDOMNESS = "draws random numbers on the host, which a replay would not draw again"

# Functions written in C can't be looked into. Those of these packages depend only on their arguments.
_PURE = {
    "torch", "torchvision", "numpy", "builtins", "math", "cmath", "itertools", "collections", "functools", "re", "sys",
    "_operator", "_functools", "_collections", "_abc", "_bisect", "_heapq", "_struct", "_warnings", "_weakref",
}  # fmt: skip
_IMPURE_BUILTINS = (print, input, breakpoint, eval, exec, globals)
_OPERATORS = ("aten", "prim", "prims", "profiler", "torchvision")  # one of the user's own could run any Python
_NOT_TRACED = (__name__, "warnings", "_py_warnings", "importlib", "importlib._bootstrap")  # nor what they call


class Backup:
    """Tensors and the random generators, to be put back."""

    def __init__(self, device: torch.device, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors: list[Tensor] = []
        self._snapshots: list[Snapshot] = []
        self._bytes, self._rewind = 0, Rewind([device])
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        self._bytes += tensor.nbytes
        self._snapshots.append(Snapshot([tensor], on_host=self._bytes > BACKUP_BYTES_ON_GPU))
        self.tensors.append(tensor)

    def restore(self) -> None:
        self._rewind()
        for snapshot in self._snapshots:
            snapshot.restore()


class Trace(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.reach = Reach([*work.reads, *work.spared], work.apart, with_gradients=work.trains is not None)
        self.backup = Backup(work.device)  # of what existed before and has been written, as whole storages
        self.dtypes: set[torch.dtype] = set()
        self.callbacks = 0  # how often PyTorch has called the user's Python in the latest `run`
        self.draws_again = False  # the latest `run` drew on the GPU and put the generator back, as checkpointing does
        self._has_drawn = False
        self._trains = None if work.trains is None else set(map(id, work.trains))
        self._device, self._is_update, self._written = work.device, work.is_update, set[int]()
        self._spared = {tensor.untyped_storage().data_ptr() for tensor in work.spared}
        self._followed: set[int] = set()  # the ids of the code that is not PyTorch's
        self._skipped_frame: types.FrameType | None = None
        self._refusal: CannotCapture | None = None

    def run(self, function: Callable[..., _Result], *arguments: Tensor) -> _Result:
        """On this thread alone, and uncompiled, so that every function shows."""
        profiler: Any = sys.getprofile()
        was_collecting, self.callbacks = gc.isenabled(), 0
        state, self._has_drawn = torch.cuda.get_rng_state(self._device), False
        gc.disable()  # or finalisers that have nothing to do with it would run in between
        try:
            with torch.autograd.set_multithreading_enabled(False), torch.compiler.set_stance("force_eager"), self:
                sys.setprofile(self._on_event)
                try:
                    result = function(*arguments)
                finally:
                    sys.setprofile(profiler if callable(profiler) else None)
        finally:
            if hasattr(profiler, "enable"):  # cProfile
                profiler.enable()
            if was_collecting:
                gc.enable()
            if self._refusal:  # even if the code has caught it
                raise self._refusal
        self.reach.follow_imports()
        self.draws_again = self._has_drawn and torch.equal(torch.cuda.get_rng_state(self._device), state)
        return result

    def undo(self) -> None:
        self.reach.state.restore()
        self.backup.restore()

    # Python

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._skipped_frame is not None:
            if event == "return" and frame is self._skipped_frame:
                self._skipped_frame = None
            return
        if self._refusal and frame.f_code.co_flags & CO_GENERATOR:  # it is being closed, and an error would be printed
            return
        try:
            if event == "call":
                self._on_call(frame)
            elif event == "c_call" and id(frame.f_code) in self._followed:
                _require_pure(argument)
        except CannotCapture as refusal:
            self._refusal = self._refusal or refusal
        # Not inside PyTorch's own Python, which may be halfway through leaving a context.
        if self._refusal and event != "return" and not is_torch(frame.f_globals.get("__name__")):
            raise self._refusal

    def _on_call(self, frame: types.FrameType) -> None:
        code, module, caller = frame.f_code, frame.f_globals.get("__name__"), frame.f_back
        assert caller is not None
        if module in _NOT_TRACED:
            self._skipped_frame = frame
            return
        if is_torch(module):
            self.reach.is_about_to_run(code, frame.f_globals, trusted=True)
            return
        is_the_work = caller.f_code is Trace.run.__code__
        is_callback = not is_the_work and id(caller.f_code) not in self._followed
        if not self.reach.has_reached(code):
            if is_callback and is_library(module):  # PyTorch's own helper
                return
            if is_callback:
                raise CannotCapture(f"runs {code.co_qualname}, whose variables can't be found")
            self.reach.add([type(frame.f_locals.get("self"))])
        self.callbacks += is_callback
        self._followed.add(id(code))
        # Checkpointing uses contextlib, whose `getattr` of a fixed name would have us watch every attribute.
        self.reach.is_about_to_run(code, frame.f_globals, trusted=is_the_work or module == "contextlib")

    # Operators

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, spared = keywords or {}, []
        self._has_drawn |= torch.Tag.nondeterministic_seeded in operator.tags
        try:
            is_redefined = any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)
            if operator.namespace not in _OPERATORS or is_redefined:
                raise CannotCapture(f"runs {operator.name()} in Python of its own, which can't be watched")
            for position, parameter in enumerate(operator._schema.arguments):
                value = arguments[position] if position < len(arguments) else keywords.get(parameter.name)
                # BatchNorm's operators don't declare that they write their statistics.
                is_written = parameter.name.startswith("running_") or (
                    parameter.alias_info and parameter.alias_info.is_write
                )
                values = value if isinstance(value, list | tuple) else [value]
                for each in values:
                    if isinstance(each, Tensor):
                        is_spared = is_written and each.untyped_storage().data_ptr() in self._spared
                        if is_spared:
                            spared.append(each)
                        self._on_argument(each, needs_backup=bool(is_written) and not is_spared)
            if spared and not self._is_update:
                raise CannotCapture("changes the centres or its own inputs in place")
        except CannotCapture as refusal:
            self._refusal = self._refusal or refusal
        if self._refusal:
            raise self._refusal
        return self._run_sparing(spared, operator, arguments, keywords)

    def _run_sparing(self, spared: list[Tensor], operator: Any, arguments: Any, keywords: Any) -> Any:
        """A skipped update must write back the values that were there. One operator's tile is small enough to keep."""
        part: Any = ...
        if operator is torch.ops.aten.index_put_.default:
            part = tuple(slice(None) if index is None else index for index in arguments[1])
        pairs = [(tensor, tensor[part].clone()) for tensor in spared]
        result = operator(*arguments, **keywords)
        if all(torch.equal(tensor[part], before) for tensor, before in pairs):
            return result
        for tensor, before in pairs:
            tensor[part] = before
        self._refusal = CannotCapture("changes the centres or their state even if found_inf is set")
        raise self._refusal

    def _on_argument(self, tensor: Tensor, needs_backup: bool) -> None:
        self.dtypes.add(tensor.dtype)
        needs_gradient = self._trains is not None and tensor.requires_grad and id(tensor) in self.reach.tensors
        if needs_gradient and id(tensor) not in (self._trains or ()):
            raise CannotCapture(f"uses {self.reach.tensors[id(tensor)]}, whose gradient a replay would not deliver")
        if tensor.is_cuda and tensor.device != self._device:  # a capture would leave that work out
            raise CannotCapture("uses a tensor on another GPU")
        if needs_backup and tensor.is_cuda:
            storage = tensor.untyped_storage()
            if storage.data_ptr() in self.reach.storages and storage.data_ptr() not in self._written:
                self._written.add(storage.data_ptr())
                self.backup.add(torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage))


def _require_pure(function: Any) -> None:
    owner = function.__self__
    module = function.__module__ or native_type(owner if isinstance(owner, type) else type(owner)).__module__
    if module == "_random":
        raise CannotCapture(HOST_RANDOMNESS)
    if module.partition(".")[0] not in _PURE or function in _IMPURE_BUILTINS:
        raise CannotCapture(f"calls {function.__name__}(), which a replay would not do")
