"""A gallery's images at one moment, and the search over them."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from data import Labelled
from data.sets import Column, distinct_in_each, number_classes
from tools.search import ClassSearch

from .rows import Rows

_BLOCK = 4096  # strangers, whose vectors are copied at a time


class Nearest(NamedTuple):
    cosines: np.ndarray  # [n]
    labels: np.ndarray  # [n]


class Enrolled:
    """The rows are grouped by identity, and the small identities come first, which makes the search quickest."""

    def __init__(self, rows: Rows, devices: list[torch.device], more: Rows | None = None) -> None:
        more = more or rows.chosen(np.arange(0))
        labels, _ = number_classes(np.r_[rows.names, more.names])
        order = np.lexsort([labels, np.bincount(labels)[labels]])
        is_in_order = not more and (np.diff(order) > 0).all()  # as a saved gallery is, which then needs no copy
        self.rows = rows if is_in_order else rows.joined(more, order.argsort())
        self.starts = np.flatnonzero(np.diff(labels[order], prepend=-1, append=-2))[: len(order) + 1]  # [C + 1]
        self.names: list[str] = self.rows.names[self.starts[:-1]].tolist()
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self.labels, self.devices = np.arange(len(self.names)).repeat(np.diff(self.starts)), devices

    @cached_property
    def search(self) -> ClassSearch:
        """Its first use moves the vectors to the GPUs."""
        return ClassSearch(torch.from_numpy(self.rows.vectors), self.devices, self.starts)

    @cached_property
    def has_sound_sightings(self) -> bool:
        """False if one sighting shows most identities, as when each identity counts its own."""
        named = np.flatnonzero(self.rows.sightings)
        identities = distinct_in_each(_numbered(self.rows.sightings[named]), self.labels[named])
        return 2 * identities.max(initial=0) <= len(self.names)

    def labelled(self) -> Labelled:
        return Labelled(self.rows, self.labels, self.names)

    def rows_of(self, name: str) -> slice:
        return slice(*self.starts[self.numbers[name] :][:2]) if name in self.numbers else slice(0, 0)

    def nearest(self, strangers: Rows, indices: np.ndarray, are_own: bool, by_sighting: bool) -> Nearest:
        """For the strangers at `indices`, outside each one's own identity and own sighting."""
        own = np.array([self.numbers.get(name, -1) if are_own else -1 for name in strangers.names[indices]])
        search, keys, found = self.search, None, []
        if by_sighting and self.shares_a_sighting(sightings := strangers.sightings[indices]):
            ours, theirs = np.split(_numbered(np.r_[self.rows.sightings, sightings]), [len(self.rows)])
            own, keys = np.c_[own, np.where(theirs < 0, -2, theirs)], torch.from_numpy(np.c_[self.labels, ours])
            search = ClassSearch(torch.from_numpy(self.rows.vectors), self.devices)  # by image, and not by identity
        for block in (slice(start, start + _BLOCK) for start in range(0, len(indices), _BLOCK)):
            queries = torch.from_numpy(strangers.vectors[indices[block]]), torch.from_numpy(own[block])
            found.append(search.nearest_others(*queries, k=1) if keys is None else search.nearest_apart(*queries, keys))
        cosines, places = (torch.cat(parts)[:, 0].numpy() for parts in zip(*found, strict=True))
        return Nearest(cosines.clip(min=-1), places if keys is None else self.labels[places])

    def shares_a_sighting(self, sightings: np.ndarray) -> bool:
        return any(set(sightings).intersection(self.rows.sightings))


def _numbered(sightings: np.ndarray) -> np.ndarray:
    """-1 where there is none."""
    return Column(name or None for name in sightings).numbered()[0].astype(np.int64)
