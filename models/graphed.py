"""A replica's forward and backward passes as two CUDA graphs."""

from typing import Any

import torch
from torch import Tensor

from .backbone import Backbone
from .flat import FlatGradient


def capture_replica(
    graphs: Any, backbone: Backbone, gradient: FlatGradient, pixels: Tensor, micro_batches: int, trains: bool
) -> list[Any] | None:
    """`graphs` is the trainer's `CudaGraphs`. None means that the replica must run eagerly.

    The first graph maps the pixels to what `forward_pixels` returns. The second, if it `trains`, maps
    the gradients of those to the flat gradient.
    """
    device = gradient.flat.device
    precision = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    in_flight: list[Any] = []  # the micro-batches, and their outputs

    def run(piece: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast("cuda", *precision, cache_enabled=False):  # a cached cast would be left out of the graph
            return backbone.forward_pixels(piece)

    def forward(pixels: Tensor) -> tuple[Tensor, ...]:
        pieces = pixels.tensor_split(micro_batches)
        with torch.set_grad_enabled(trains and micro_batches == 1):
            outputs = [run(piece) for piece in pieces]
        in_flight[:] = pieces, outputs
        with torch.no_grad():
            return tuple(
                torch.cat(stage) if len(stage) > 1 else stage[0].detach() for stage in zip(*outputs, strict=True)
            )

    def backward(*grad_outputs: Tensor) -> tuple[Tensor]:
        pieces, outputs = in_flight
        try:
            for index, piece in enumerate(pieces):
                roots = outputs[0] if micro_batches == 1 else run(piece)
                pairs = [
                    (root, grad_output.tensor_split(micro_batches)[index])
                    for root, grad_output in zip(roots, grad_outputs, strict=True)
                    if root.requires_grad
                ]
                with torch.autocast("cuda", enabled=False):
                    torch.autograd.backward([root for root, _ in pairs], [grad_output for _, grad_output in pairs])
            gradient.collect()
        finally:
            in_flight.clear()
            for parameter in gradient.parameters:
                parameter.grad = None
        return (gradient.flat,)

    stages = [(forward, [pixels]), (backward, None)][: 1 + trains]
    signature = micro_batches, precision, gradient
    return graphs.capture(
        backbone, "the backbone" if trains else "a frozen network", device, stages, signature, backbone
    )
