"""Python values as they were when a graph was captured: whether any has changed since, and putting them back."""

import ctypes
import gc
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress, count, filterfalse, repeat
from operator import is_, ne
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import dict_version  # type: ignore[attr-defined]  # as torch.compile's guards use it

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

    def new_names(self) -> Iterator[_Place]:
        for key in self.table.keys() - self.watched:
            if self.is_read(key) and not isinstance(self.table[key], ModuleType):  # as an import adds
                yield self.place(key, MISSING)

    def _set(self, key: str, value: object) -> None:
        if not isinstance(self.table, dict):  # a class
            _set_attribute(self.owner, key, value)
        elif value is MISSING:
            del self.table[key]
        else:
            self.table[key] = value


class _Tables:
    """Dicts, which hold nearly all that is watched. Only one whose version has moved is looked into."""

    def __init__(self) -> None:
        self._places: dict[int, list[_Place]] = {}  # by the id of their dict
        self._namespaces: dict[int, list[Namespace]] = {}  # likewise, of those in which a new name counts
        self._empty: list[dict] = []  # most are, as a layer's tables of hooks are, and that is the quickest test
        self._filled: list[dict] = []
        self._versions: list[int | None] = []

    def watch(self, table: Mapping, places: Sequence[_Place] = (), namespaces: Sequence[Namespace] = ()) -> None:
        entries = table if isinstance(table, dict) else gc.get_referents(table)[0]  # a class shows only a proxy
        if id(entries) not in self._places:
            self._places[id(entries)], self._namespaces[id(entries)] = [], []
            if type(entries) in (dict, OrderedDict, defaultdict) and not entries:
                self._empty.append(entries)
            else:
                self._filled.append(entries)
                self._versions.append(dict_version(entries))
        self._places[id(entries)] += places
        self._namespaces[id(entries)] += namespaces

    def changed(self) -> list[_Place]:
        if any(self._empty):
            self._filled += filter(None, self._empty)
            self._versions += [None] * (len(self._filled) - len(self._versions))
            self._empty = list(filterfalse(None, self._empty))
        before, self._versions = self._versions, list(map(dict_version, self._filled))
        moved = [] if self._versions == before else list(compress(count(), map(ne, self._versions, before)))
        changed = []
        for position in moved:
            entries = self._filled[position]
            new_names = (place for namespace in self._namespaces[id(entries)] for place in namespace.new_names())
            found = _differing([*self._places[id(entries)], *new_names])
            # From Python 3.12 on, `update` can fill an empty dict and leave its version as it was.
            if found or not entries:
                self._versions[position] = None
            changed += found
        return changed


class PythonState:
    """It is asked in every step, so each kind of place has a quick test that runs no Python loop."""

    def __init__(self) -> None:
        self._tables, self._in_tables = _Tables(), 0

        self._attributes: list[_Place] = []
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[Any] = []

        self._contents: list[_Place] = []  # of the containers that are not among the tables
        self._containers: list[Collection] = []
        self._sizes: list[int] = []
        self._views: list[Collection] = []  # live, of the containers that have items
        self._items: list[Any] = []

        self._memories: list[_Place] = []
        self._tensors: list[Tensor] = []
        self._addresses = bytearray()  # which are quicker to fetch from memory than as many objects

        self._arrays: list[_Place] = []

    def __len__(self) -> int:
        return self._in_tables + len(self._values) + len(self._items)

    # What to watch

    def watch_name(self, namespace: Namespace, key: str) -> None:
        namespace.watched.add(key)
        self._tables.watch(namespace.table, [namespace.place(key, namespace.table.get(key, MISSING))])
        self._in_tables += 1

    def watch_for_new_names(self, namespace: Namespace) -> None:
        self._tables.watch(namespace.table, namespaces=[namespace])

    def watch_attribute(self, owner: object, name: str, label: str) -> Any:
        """For what lies in no dict, such as a slot. It returns the value."""
        read = partial(getattr, owner, name, MISSING)
        self._attributes.append(_Place(label, read, partial(_set_attribute, owner, name), read()))
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(self._attributes[-1].value)
        return self._values[-1]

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
        place = _Place(label, read, write, read())
        if type(container) in (dict, defaultdict) or (type(container) is OrderedDict and not items):  # it can reorder
            self._tables.watch(container, [place])
            self._in_tables += len(items)
            return items
        self._contents.append(place)
        self._containers.append(views[0])
        self._sizes.append(len(views[0]))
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
        self._addresses += struct.pack("Q", tensor.data_ptr())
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
        for place in self._changed():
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

    def _changed(self) -> list[_Place]:
        suspects = list(self._arrays)
        if not all(map(is_, map(getattr, self._owners, self._names, repeat(MISSING)), self._values)):
            suspects += self._attributes  # which are touched only now, since fetching them from memory takes time
        same_sizes = list(map(len, self._containers)) == self._sizes
        if not same_sizes or not all(map(is_, chain.from_iterable(self._views), self._items)):
            suspects += self._contents
        if struct.pack(f"{len(self._tensors)}Q", *map(Tensor.data_ptr, self._tensors)) != self._addresses:
            suspects += self._memories
        return self._tables.changed() + _differing(suspects)

    def _watch_bytes(self, label: str, read: Callable[[], bytes], write: Callable[[bytes], object]) -> None:
        self._arrays.append(_Place(label, read, write, read()))


def _differing(places: list[_Place]) -> list[_Place]:
    return [place for place in places if not _is_same(place.read(), place.value)]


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
