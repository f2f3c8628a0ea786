"""Each replica's forward and backward passes as two CUDA graphs."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from models import Backbone, Replicas
from models.flat import FlatGradient
from models.replay import keeping_no_activations
from models.replicas import ForwardPixels
from utils.errors import UserError

from .cache import CudaGraphs
from .checked import Captured
from .graph import Backward, Outputs, Work


def capture_replicas(
    graphs: CudaGraphs, replicas: Replicas, slices: Sequence[Tensor], trains: bool
) -> list[ForwardPixels]:
    """For `Replicas.graphs`: what stands in for each replica's `forward_pixels`, or nothing."""

    def works() -> list[Work]:
        by_replica = zip(replicas.backbones, replicas.gradients, slices, strict=True)
        return [_work(*replica, replicas.micro_batches, trains) for replica in by_replica]

    inputs = [(pixels.shape, pixels.dtype) for pixels in slices]
    signature = inputs, replicas.micro_batches, list(replicas.backbones), list(replicas.gradients)
    captured = graphs.capture(replicas, "the backbone" if trains else "a frozen network", signature, works)
    return [_ForwardPixels(each) for each in captured]


class _ForwardPixels:
    """For one call, since a second would overwrite the first one's activations."""

    def __init__(self, captured: Captured) -> None:
        self._captured, self._was_called = captured, False

    def __call__(self, pixels: Tensor) -> tuple[Tensor, ...]:
        work = self._captured.work
        if self._was_called or (pixels.shape, pixels.dtype) != (work.inputs[0].shape, work.inputs[0].dtype):
            raise UserError(
                "Replicas._forward calls a CUDA graph twice, or with pixels of another shape or dtype: make that "
                "change in the backbone's forward, or pass --no_cuda_graphs"
            )
        self._was_called = True
        outputs = _Replay.apply(torch.empty(0, requires_grad=work.trains is not None), self._captured, pixels)
        vars(outputs[0]).update(vars(self._captured.graphs[0].outputs[0]))  # the mark of `forward_pixels`
        return outputs


class _Replay(torch.autograd.Function):
    """Its backward pass writes the replica's flat gradient. `anchor` only gives the outputs a `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, captured: Captured, pixels: Tensor) -> tuple[Tensor, ...]:
        ctx.captured = captured
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in captured(pixels))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.captured.backward(*(0.0 if gradient is None else gradient for gradient in gradients))
        return None, None, None


def _work(backbone: Backbone, gradient: FlatGradient, pixels: Tensor, micro_batches: int, trains: bool) -> Work:
    """From the pixels to what `forward_pixels` returns; and if it `trains`, from their gradients to the flat one."""
    precision = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")

    def run(piece: Tensor) -> tuple[Tensor, ...]:
        # A cached cast would be left out of the graph.
        with torch.set_grad_enabled(trains), torch.autocast("cuda", *precision, cache_enabled=False):
            return backbone.forward_pixels(piece)

    def forward(pixels: Tensor) -> tuple[Outputs, Backward | None]:
        pieces = pixels.tensor_split(micro_batches)
        with keeping_no_activations() if trains and micro_batches > 1 else nullcontext():
            by_piece = [run(piece) for piece in pieces]

        def backward(*grad_outputs: Tensor) -> Outputs:
            try:
                for index, piece in enumerate(pieces):
                    roots = by_piece[0] if micro_batches == 1 else run(piece)
                    pairs = [
                        (root, grad_output.tensor_split(micro_batches)[index])
                        for root, grad_output in zip(roots, grad_outputs, strict=True)
                        if root.requires_grad
                    ]
                    with torch.autocast("cuda", enabled=False):
                        torch.autograd.backward([root for root, _ in pairs], [each for _, each in pairs])
                gradient.collect()
            finally:
                for parameter in gradient.parameters:
                    parameter.grad = None
            return (gradient.flat,)

        stages = [[output.detach() for output in stage] for stage in zip(*by_piece, strict=True)]
        outputs = tuple(torch.cat(stage) if len(stage) > 1 else stage[0] for stage in stages)
        vars(outputs[0]).update(vars(by_piece[0][0]))  # `forward_pixels` may have marked the features
        return outputs, backward if trains else None

    return Work(
        forward,
        [pixels.clone()],
        reads=[backbone],
        trains=gradient.parameters if trains else None,
        before_check=gradient.flat.zero_ if trains else lambda: None,  # or a graph that wrote nothing would pass
    )
