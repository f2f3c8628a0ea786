"""The graphs of a run. A part that they can't do right runs eagerly, which one line says, and the rest keeps them."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from utils.messages import note

from .checked import Captured, Findings, capture_again, capture_and_check, on_side_stream
from .graph import AllGraphs, CannotCapture, NotYet, Work

MOST_CHECKS_IN_A_ROW = 4  # a check and a capture cost as much as many steps
STEPS_THAT_REPAY_A_CHECK = 100
FIRST_COMPARISON = 100  # replays after which a graph is compared with eager code again; then four times as many


@dataclass
class _Part:
    signature: object = None
    findings: list[Findings] = field(default_factory=list)  # they outlive the graphs
    captured: list[Captured] = field(default_factory=list)
    is_eager: bool = False
    checks_in_a_row: int = 0
    uses: int = 0  # since the capture
    next_comparison: int = 0

    def change(self, signature: object) -> str | None:
        if not self.findings or signature != self.signature:
            return "a setting or a shape"
        return next(filter(None, (findings.reads.change() for findings in self.findings)), None)


class CudaGraphs:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._parts: dict[tuple[object, str], _Part] = {}
        self._all = AllGraphs()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}  # PyTorch's own capture stream is one GPU's
        self._are_in_use = False  # in this step
        self._have_unused = False
        self._noted: set[str] = set()  # in this step

    def begin_step(self) -> None:
        self._are_in_use = False
        self._noted.clear()
        if self._have_unused:
            self._destroy_all()

    def capture(self, owner: object, what: str, signature: object, works: Callable[[], list[Work]]) -> list[Captured]:
        """A graph for each of the works; or none, and the caller must run eagerly. Call it before every replay.

        They are checked anew when `signature` or anything that their code reads has changed.
        """
        part = self._parts.setdefault((owner, what), _Part())
        if part.is_eager:
            return []
        signature = signature, _torch_settings()
        try:
            if change := part.change(signature):
                self._check(part, signature, works, change)
            elif not part.captured or part.captured[0].is_destroyed:
                self._capture_again(part, works())
            else:
                self._count_a_use(part)
        except CannotCapture as reason:
            part.is_eager = not isinstance(reason, NotYet) or part.checks_in_a_row >= MOST_CHECKS_IN_A_ROW
            part.findings, part.captured, part.signature = [], [], None
            if part.is_eager and what not in self._noted:  # each GPU's branch or optimiser is a part of its own
                self._noted.add(what)
                note(f"{what} {reason}, so that part runs without CUDA graphs")
        if not part.captured:
            gc.collect()  # the error held the tensors of the run that it stopped
            self._destroy_unused()
        self._are_in_use |= bool(part.captured)
        return part.captured

    def drop(self) -> None:
        """Frees their memory, between two steps. The next step captures them again, with no new check."""
        self._destroy_all()
        for part in self._parts.values():
            part.checks_in_a_row = 0

    def _check(self, part: _Part, signature: object, works: Callable[[], list[Work]], change: str) -> None:
        part.findings, part.captured = [], []
        self._destroy_unused()
        part.checks_in_a_row += 1
        if part.checks_in_a_row > MOST_CHECKS_IN_A_ROW:
            raise CannotCapture(f"reads {change}, which changes every few steps")
        captured = []
        for work in works():
            with on_side_stream(self._stream_of(work.device)):
                captured.append(capture_and_check(work, self._all))
        part.signature, part.findings = signature, [each.findings for each in captured]
        part.captured, part.uses, part.next_comparison = captured, 0, FIRST_COMPARISON

    def _capture_again(self, part: _Part, works: list[Work]) -> None:
        captured = []
        for work, findings in zip(works, part.findings, strict=True):
            with on_side_stream(self._stream_of(work.device)):
                captured.append(capture_again(work, findings, self._all))
        part.captured, part.uses, part.next_comparison = captured, 0, FIRST_COMPARISON

    def _count_a_use(self, part: _Part) -> None:
        part.uses += 1
        if part.uses == STEPS_THAT_REPAY_A_CHECK:
            part.checks_in_a_row = 0
        if part.uses < part.next_comparison:
            return
        part.next_comparison *= 4
        try:
            for captured in part.captured:
                if not captured.work.is_update:
                    captured.compare_with_eager()
        except CannotCapture as reason:
            raise CannotCapture(f"now {reason}, and may have done so in its last {part.uses} steps") from None
        except RuntimeError:  # no memory is spare for it; any other error also fails the replay that follows
            return

    def _stream_of(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]

    def _destroy_unused(self) -> None:
        """With all others. If this step needs some of those, that waits for the next."""
        used = {graph for part in self._parts.values() for captured in part.captured for graph in captured.graphs}
        self._have_unused |= not used.issuperset(self._all.graphs)
        if self._have_unused and not self._are_in_use:
            self._destroy_all()

    def _destroy_all(self) -> None:
        self._all.destroy()
        for part in self._parts.values():
            part.captured = []
        self._have_unused = False


def _torch_settings() -> tuple:
    """Those that choose kernels. They lie in C++, where no Python value shows them."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled(),
        cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.enabled, cudnn.benchmark, cudnn.deterministic,  # type: ignore[attr-defined]
        cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(),
    )  # fmt: skip
