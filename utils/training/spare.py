"""Without --workspace_mib, the heads borrow the memory that a step leaves unused. No result depends on how much."""

import torch

from heads.branch import Branch
from heads.tiled.spare import spare_for
from utils.messages import note

from .components import Components


class SpareMemory:
    def __init__(self, components: Components, enabled: bool) -> None:
        self._components = components
        self._shares: dict[Branch, int] | None = None if enabled else {}  # bytes; None until they have been measured
        self._has_had_peak = self._is_lent = False

    def begin_step(self, reaches_the_peak: bool) -> None:
        if self._shares is None and self._has_had_peak:
            self._shares = spare_for(branch for head in self._components.heads() for branch in head.am_branches)
        self._has_had_peak |= reaches_the_peak
        if not self._shares or self._is_lent:
            return
        self._components.drop_graphs()
        torch.cuda.empty_cache()  # or the probabilities would split the blocks that the backbone needs
        self._is_lent = True
        try:
            for branch, spare_bytes in self._shares.items():
                branch.engine.keep_within(spare_bytes)
        except torch.OutOfMemoryError:  # another program has taken it since
            self.take_back_for_good()

    def take_back(self) -> None:
        """Until the next step. Drop the graphs first, which would keep that memory alive."""
        for branch in self._shares or ():
            branch.engine.keep_within(0)
        self._is_lent = False

    def take_back_for_good(self) -> bool:
        """Returns whether any was lent."""
        if not self._is_lent:
            return False
        self.take_back()
        self._shares = {}
        torch.cuda.empty_cache()
        note("memory ran short, so the head gives back what it had borrowed, and goes on more slowly")
        return True
