"""Python values as they were when a graph was captured: whether any has changed since, and putting them back."""

import ctypes
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress
from operator import contains, getitem, is_, is_not
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

MISSING = object()  # the value of a name that is not set


class _Place(NamedTuple):
    label: str  # for the user, such as "Dropout.p"
    read: Callable[[], Any]
    write: Callable[[Any], object]
    value: Any


class Namespace:
    """The attributes of an object, a class or a module."""

    def __init__(self, owner: object, table: Mapping[str, Any], label: str, is_read: Callable[[str], bool]) -> None:
        self.owner, self.table, self.label, self.is_read = owner, table, label, is_read
        self.watched: set[str] = set()

    def place(self, key: str, value: object) -> _Place:
        return _Place(f"{self.label}.{key}", partial(self.table.get, key, MISSING), partial(self._set, key), value)

    def _set(self, key: str, value: object) -> None:
        if not isinstance(self.table, dict):  # a class
            _set_attribute(self.owner, key, value)
        elif value is MISSING:
            del self.table[key]
        else:
            self.table[key] = value


class _Lookups:
    """Many values of one kind, such as `getattr(owner, name)`, that one loop in C compares with what they were."""

    def __init__(self, look_up: Callable[[Any, str], Any]) -> None:
        self._look_up = look_up
        self.places: list[_Place] = []
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[Any] = []

    def add(self, owner: object, name: str, place: _Place) -> None:
        self.places.append(place)
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(False if place.value is MISSING else place.value)

    def suspects(self) -> list[_Place]:
        try:
            if all(map(is_, map(self._look_up, self._owners, self._names), self._values)):
                return []
            return list(compress(self.places, map(is_not, map(self._look_up, self._owners, self._names), self._values)))
        except (KeyError, AttributeError):  # one has been deleted
            return self.places


class _Sizes:
    """The lengths of many containers. Most are empty, as a layer's tables of hooks are, and those are the quickest."""

    def __init__(self) -> None:
        self._empty: list[Collection] = []
        self._filled: list[Collection] = []
        self._lengths: list[int] = []

    def add(self, container: Collection) -> None:
        if container:
            self._filled.append(container)
            self._lengths.append(len(container))
        else:
            self._empty.append(container)

    def are_the_same(self) -> bool:
        return not any(self._empty) and list(map(len, self._filled)) == self._lengths

    def accept(self) -> None:
        """Their present lengths."""
        containers, self._empty, self._filled, self._lengths = self._empty + self._filled, [], [], []
        for container in containers:
            self.add(container)


class PythonState:
    """It is asked in every step, so each kind of place has a quick test that runs no Python loop."""

    def __init__(self) -> None:
        self._names, self._attributes = _Lookups(getitem), _Lookups(getattr)
        self._unset_names, self._unset_attributes = _Lookups(contains), _Lookups(hasattr)
        self._lookups = self._names, self._attributes, self._unset_names, self._unset_attributes

        self._namespaces: list[Namespace] = []
        self._table_sizes = _Sizes()

        self._contents: list[_Place] = []
        self._sizes = _Sizes()
        self._views: list[Collection] = []  # live, of the containers that have items
        self._items: list[Any] = []

        self._memories: list[_Place] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []

        self._arrays: list[_Place] = []

    def __len__(self) -> int:
        return sum(len(lookups.places) for lookups in self._lookups) + len(self._items)

    # What to watch

    def watch_name(self, namespace: Namespace, key: str) -> None:
        namespace.watched.add(key)
        place = namespace.place(key, namespace.table.get(key, MISSING))
        (self._unset_names if place.value is MISSING else self._names).add(namespace.table, key, place)

    def watch_for_new_names(self, namespace: Namespace) -> None:
        self._namespaces.append(namespace)
        self._table_sizes.add(namespace.table)

    def watch_attribute(self, owner: object, name: str, label: str) -> Any:
        """For what lies in no dict, such as a slot. It returns the value."""
        read = partial(getattr, owner, name, MISSING)
        place = _Place(label, read, partial(_set_attribute, owner, name), read())
        (self._unset_attributes if place.value is MISSING else self._attributes).add(owner, name, place)
        return place.value

    def watch_contents(self, container: Any, kind: Any, label: str) -> list[Any]:
        """`kind` is the built-in type whose methods to use, such as dict. It returns the keys and the items."""
        is_dict = issubclass(kind, dict)
        views = [kind.keys(container), kind.values(container)] if is_dict else [container]

        def read() -> tuple:
            return tuple(kind.items(container) if is_dict else container)

        def write(items: tuple) -> None:
            kind.clear(container)
            (kind.update if issubclass(kind, dict | set) else kind.extend)(container, items)

        items = list(chain.from_iterable(views))
        self._contents.append(_Place(label, read, write, read()))
        self._sizes.add(container if type(container) is kind else views[0])  # a subclass may have its own `__len__`
        if items:
            self._views += views
            self._items += items
        return items

    def watch_tensor(self, tensor: Tensor, label: str) -> None:
        """A replay reads a GPU's memory anew, but it has frozen the address, and any value that lay on the host."""

        def read() -> tuple:
            return tensor.dtype, tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()

        def write(memory: tuple) -> None:
            tensor.data = torch.empty(0, dtype=memory[0], device=memory[1].device).set_(*memory[1:])

        self._memories.append(_Place(label, read, write, read()))
        self._tensors.append(tensor)
        self._addresses.append(tensor.data_ptr())
        if tensor.is_cpu:  # by its storage, because no operator may run while code is being traced
            storage = tensor.untyped_storage()
            self._watch_bytes(
                label,
                lambda: ctypes.string_at(storage.data_ptr(), storage.nbytes()),
                lambda values: ctypes.memmove(storage.data_ptr(), values, min(len(values), storage.nbytes())),
            )

    def watch_array(self, array: np.ndarray, label: str) -> None:
        self._watch_bytes(
            label,
            array.tobytes,
            lambda values: np.copyto(array, np.frombuffer(values, array.dtype).reshape(array.shape)),
        )

    # What has changed

    def change(self) -> str | None:
        """The name of something that is not as it was."""
        return next((place.label for place in self._changed()), None)

    def restore(self) -> None:
        for place in list(self._changed()):
            place.write(place.value)

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        now = [(place, place.read()) for place in self._changed()]
        self.restore()
        try:
            yield
        finally:
            for place, value in now:
                place.write(value)

    def _changed(self) -> Iterator[_Place]:
        suspects = [place for lookups in self._lookups for place in lookups.suspects()] + self._arrays
        if not self._sizes.are_the_same() or not all(map(is_, chain.from_iterable(self._views), self._items)):
            suspects += self._contents
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            suspects += self._memories
        if not self._table_sizes.are_the_same():
            new_names = list(self._new_names())
            suspects += new_names
            if not new_names:
                self._table_sizes.accept()
        return (place for place in suspects if not _is_same(place.read(), place.value))

    def _new_names(self) -> Iterator[_Place]:
        for namespace in self._namespaces:
            for key in namespace.table.keys() - namespace.watched:
                if namespace.is_read(key) and not isinstance(namespace.table[key], ModuleType):  # as an import adds
                    yield namespace.place(key, MISSING)

    def _watch_bytes(self, label: str, read: Callable[[], bytes], write: Callable[[bytes], object]) -> None:
        self._arrays.append(_Place(label, read, write, read()))


def _set_attribute(owner: Any, name: str, value: object) -> None:
    """Past any `__setattr__` of the owner's own, such as a frozen dataclass's."""
    base: Any = type if isinstance(owner, type) else object
    if value is MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def _is_same(value: Any, other: Any) -> bool:
    if value is other:
        return True
    if type(value) is not type(other):
        return False
    if isinstance(value, tuple):
        return len(value) == len(other) and all(map(_is_same, value, other))
    return isinstance(value, int | float | str | bytes | np.generic | torch.device) and bool(value == other)
