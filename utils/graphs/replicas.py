"""Each replica's forward and backward passes as two CUDA graphs."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from models import Replicas
from models.flat import FlatGradient
from models.outputs import FEATURES, Forward, Inputs, PixelsToOutputs, Slice
from models.replay import keeping_no_activations
from utils.errors import UserError

from .cache import CudaGraphs
from .checked import Captured
from .graph import Backward, Outputs, Work


def capture_replicas(graphs: CudaGraphs, replicas: Replicas, slices: Sequence[Slice], trains: bool) -> list[Forward]:
    """For `Replicas.graphs`: what stands in for each of its `forwards`, or nothing."""

    def works() -> list[Work]:
        by_replica = zip(replicas.forwards, replicas.gradients, slices, strict=True)
        return [_work(*replica, replicas.micro_batches, trains) for replica in by_replica]

    layouts = list(map(_layout, slices))
    signature = layouts, replicas.micro_batches, list(replicas.forwards), list(replicas.gradients)
    captured = graphs.capture(replicas, "the backbone" if trains else "a frozen network", signature, works)
    return [_GraphedForward(each, layout) for each, layout in zip(captured, layouts, strict=False)]


def _layout(rows: Slice) -> list[tuple]:
    return [(title, tensor.shape, tensor.dtype) for title, tensor in [("", rows.pixels), *rows.inputs.items()]]


class _Named(tuple[Tensor, ...]):
    """A graph's outputs, with what a replay can't tell of them."""

    names: list[str]
    from_batch_norm: bool  # the features' mark, from PixelsToOutputs


class _GraphedForward:
    """For one call, since a second would overwrite the first one's activations."""

    def __init__(self, captured: Captured, layout: list[tuple]) -> None:
        self._captured, self._layout, self._was_called = captured, layout, False

    def __call__(self, pixels: Tensor, inputs: Inputs) -> dict[str, Tensor]:
        if self._was_called or _layout(Slice(pixels, inputs)) != self._layout:
            raise UserError(
                "Replicas._forward calls a CUDA graph twice, or with tensors of another shape or dtype: make that "
                "change in the backbone's forward, or pass --no_cuda_graphs"
            )
        self._was_called = True
        anchor = torch.empty(0, requires_grad=self._captured.work.trains is not None)
        named: Any = self._captured.graphs[0].outputs
        outputs = dict(zip(named.names, _Replay.apply(anchor, self._captured, pixels, *inputs.values()), strict=True))
        outputs[FEATURES].from_batch_norm = named.from_batch_norm
        return outputs


class _Replay(torch.autograd.Function):
    """Its backward pass writes the replica's flat gradient. `anchor` only gives the outputs a `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, captured: Captured, *arguments: Tensor) -> tuple[Tensor, ...]:
        ctx.captured = captured
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in captured(*arguments))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.captured.backward(*(0.0 if gradient is None else gradient for gradient in gradients))
        return (None,) * len(ctx.needs_input_grad)


def _work(to_outputs: PixelsToOutputs, gradient: FlatGradient, rows: Slice, micro_batches: int, trains: bool) -> Work:
    """From the pixels and the inputs to the outputs; and if it `trains`, from their gradients to the flat one."""
    precision, titles = (torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")), list(rows.inputs)

    def run(piece: Slice) -> dict[str, Tensor]:
        # A cached cast would be left out of the graph.
        with torch.set_grad_enabled(trains), torch.autocast("cuda", *precision, cache_enabled=False):
            return to_outputs(*piece)

    def forward(pixels: Tensor, *columns: Tensor) -> tuple[Outputs, Backward | None]:
        pieces = Slice(pixels, dict(zip(titles, columns, strict=True))).split(micro_batches)
        with keeping_no_activations() if trains and micro_batches > 1 else nullcontext():
            by_piece = [run(piece) for piece in pieces]
        names = list(by_piece[0])

        def backward(*grad_outputs: Tensor) -> Outputs:
            try:
                for index, piece in enumerate(pieces):
                    roots = by_piece[0] if micro_batches == 1 else run(piece)
                    pairs = [
                        (roots[name], grad_output.tensor_split(micro_batches)[index])
                        for name, grad_output in zip(names, grad_outputs, strict=True)
                        if roots[name].requires_grad
                    ]
                    with torch.autocast("cuda", enabled=False):
                        torch.autograd.backward([root for root, _ in pairs], [each for _, each in pairs])
                gradient.collect()
            finally:
                for parameter in gradient.parameters:
                    parameter.grad = None
            return (gradient.flat,)

        by_output = [[piece[name].detach() for piece in by_piece] for name in names]
        outputs = _Named(torch.cat(parts) if len(parts) > 1 else parts[0] for parts in by_output)
        outputs.names, outputs.from_batch_norm = names, by_piece[0][FEATURES].from_batch_norm  # type: ignore[attr-defined]
        return outputs, backward if trains else None

    return Work(
        forward,
        [tensor.clone() for tensor in (rows.pixels, *rows.inputs.values())],
        reads=[to_outputs],
        trains=gradient.parameters if trains else None,
        recomputes=micro_batches > 1,
        before_check=gradient.flat.zero_ if trains else lambda: None,  # or a graph that wrote nothing would pass
    )
