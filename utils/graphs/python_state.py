"""A replay runs no Python. So what a module's Python reads must stay as it was, and it must change nothing."""

import random
from itertools import chain
from operator import is_

import numpy as np
import torch
from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class ModuleState:
    """The attributes of a module and its layers, as they were when this was made."""

    def __init__(self, module: nn.Module | None) -> None:
        layers = list(module.modules()) if module else []
        tables = ("_parameters", "_buffers", "_modules", *_HOOKS)
        self._dicts = [table for layer in layers for table in (vars(layer), *(vars(layer)[name] for name in tables))]
        self._copies = [dict(table) for table in self._dicts]
        self._values = self._present_values()
        self.tensors = [*module.parameters(), *module.buffers()] if module else []
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.has_hooks = any(getattr(layer, name) for layer in layers for name in _HOOKS) or any(
            tensor._backward_hooks or tensor._post_accumulate_grad_hooks for tensor in self.tensors
        )

    def has_changed(self) -> bool:
        """It is asked in every step, so the usual answer takes no Python loop over the attributes."""
        now = self._present_values()
        if len(now) != len(self._values) or list(map(torch.Tensor.data_ptr, self.tensors)) != self._addresses:
            return True
        return not all(map(is_, now, self._values)) and not all(map(_is_same, now, self._values))

    def restore(self) -> None:
        for table, saved in zip(self._dicts, self._copies, strict=True):
            table.clear()
            table.update(saved)

    def _present_values(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._dicts)))


def host_generators() -> tuple:
    """Equal before and after code that draws from none of them."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), bytes(keys), position, torch.get_rng_state().numpy().tobytes()  # type: ignore[arg-type]


def _is_same(value: object, other: object) -> bool:
    return value is other or (isinstance(value, int | float | str) and type(value) is type(other) and value == other)
