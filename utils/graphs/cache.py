"""The graphs of a run. Whatever they can't do right is said in one line, and the run goes on without them."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .checked import CannotCapture, Stage, capture_and_check
from .graph import Graph
from .python_state import ModuleState

MOST_CAPTURES_IN_A_ROW = 4  # a capture costs as much as many steps
STEPS_THAT_REPAY_A_CAPTURE = 20


@dataclass
class _Entry:
    graphs: list[Graph]
    signature: object
    module: ModuleState
    uses: int = 0


class CudaGraphs:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._entries: dict[tuple[int, str], _Entry] = {}
        self._captures_in_a_row: Counter[tuple[int, str]] = Counter()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}  # PyTorch's own capture stream is one GPU's

    def capture(
        self,
        owner: object,
        what: str,
        device: torch.device,
        stages: Sequence[Stage],
        signature: object,
        module: nn.Module | None = None,
        state: Callable[[], Sequence[Tensor]] = list,
    ) -> list[Graph] | None:
        """A graph for each stage, or None if the caller must run eagerly. Call it in every step.

        They are captured again when the inputs' shapes, `signature` or an attribute of `module` has changed.
        `state` gives the tensors that the stages change, other than the module's buffers.
        """
        if not self.enabled or device.type != "cuda":
            return None
        key, example = (id(owner), what), stages[0][1]
        shapes = [(x.shape, x.dtype) for x in example if isinstance(x, Tensor)] if isinstance(example, list) else None
        entry = self._entries.get(key)
        if entry and entry.signature == (shapes, signature) and not entry.module.has_changed():
            entry.uses += 1
            if entry.uses == STEPS_THAT_REPAY_A_CAPTURE:
                del self._captures_in_a_row[key]
            return entry.graphs
        del entry
        self._entries.pop(key, None)
        self._captures_in_a_row[key] += 1
        try:
            if self._captures_in_a_row[key] > MOST_CAPTURES_IN_A_ROW:
                raise CannotCapture("changes its settings or its shapes every few steps")
            stream = self._streams.setdefault(device, torch.cuda.Stream(device))
            changed = [*state(), *(module.buffers() if module else ())]
            graphs = capture_and_check(stages, changed, lambda: ModuleState(module), stream)
        except CannotCapture as reason:
            tqdm.write(f"note: {what} {reason}, so the run goes on without CUDA graphs", file=sys.stderr)
            self.enabled, graphs = False, None
            self._entries.clear()
        if graphs:
            self._entries[key] = _Entry(graphs, (shapes, signature), ModuleState(module))
        return graphs

    def drop(self) -> None:
        """Frees their memory. The next step captures and checks them anew."""
        self._entries.clear()
        self._captures_in_a_row.clear()
