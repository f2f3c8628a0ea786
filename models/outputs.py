"""Calling a backbone: the inputs that go in beside the images, and the outputs that come back by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from utils.errors import UserError

from .backbone import Backbone

FEATURES, BEFORE_NECK = "features", "before_neck"
BEFORE_BATCH_NORM = "before_the_last_batch_norm"  # an output only if the features come straight from that layer
Inputs = Mapping[str, Tensor]  # columns [B] by title
Outputs = dict[str, Tensor]


class Slice(NamedTuple):
    """Some rows of a batch, on one GPU."""

    pixels: Tensor  # [B, H, W, 3] uint8
    inputs: Inputs  # those that the backbone takes

    def split(self, count: int) -> list["Slice"]:
        inputs = {title: column.tensor_split(count) for title, column in self.inputs.items()}
        return [
            Slice(pixels, {title: parts[index] for title, parts in inputs.items()})
            for index, pixels in enumerate(self.pixels.tensor_split(count))
        ]


def outputs_of(backbone: Backbone, images: Tensor, inputs: Inputs) -> Outputs:
    """`images` are normalised, [B, 3, H, W]. A lone tensor is the features."""
    # Copies, because `forward` may change one in place, and runs again for the mirror image or a micro-batch.
    returned = backbone(images, **{title: column.clone() for title, column in inputs.items()})
    outputs = dict(returned) if isinstance(returned, Mapping) else {FEATURES: returned}
    for name, output in outputs.items():
        if output.shape[:1] != images.shape[:1]:
            raise UserError(
                f"the backbone's output {name!r} has the shape {list(output.shape)} for {len(images)} images: "
                "return a tensor with a row for each image, and take any mean in compute_loss"
            )
    return outputs


def features_of(backbone: Backbone, images: Tensor, inputs: Inputs) -> Tensor:
    """[B, D]. In evaluation mode, that is the embedding."""
    return outputs_of(backbone, images, inputs)[FEATURES]


@contextmanager
def after_the_neck(backbones: Sequence[Backbone]) -> Iterator[None]:
    """Inside the block, the embedding is taken after the neck, so that it can be compared with the centres."""
    usually = backbones[0].embed_before_neck
    try:
        for backbone in backbones:
            backbone.embed_before_neck = False
        yield
    finally:
        for backbone in backbones:
            backbone.embed_before_neck = usually


def batch_norms_of_neck(backbone: Backbone) -> list[nn.BatchNorm1d]:
    """The BatchNorm1d layers that are the neck or lie in it, apart from any with a `forward` of its own."""
    layers = [layer for layer in backbone.neck.modules() if isinstance(layer, nn.BatchNorm1d)]
    return [layer for layer in layers if type(layer).forward is nn.BatchNorm1d.forward]


class Recorder:
    """A forward hook that records each call's layer, input and output during a step's forward pass."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, Tensor, Tensor]] | None = None

    def __call__(self, layer: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> None:
        if self.calls is not None:
            self.calls.append((layer, arguments[0], result))

    def attach(self, layer: nn.Module) -> RemovableHandle:
        """Ahead of other hooks, which may replace the output. `prepend=True` would crash torch 2.11's compiler."""
        others, handle = list(layer._forward_hooks), layer.register_forward_hook(self)
        for key in others:
            layer._forward_hooks[key] = layer._forward_hooks.pop(key)
        return handle

    def is_unchanged(self, result: Tensor) -> bool:
        """Whether nothing has changed the layer's last output in place."""
        return not result.is_inference() and result._version == 0


def run_backbone(backbone: Backbone, pixels: Tensor, inputs: Inputs) -> Outputs:
    return outputs_of(backbone, backbone.normalize(pixels), inputs)


class ReplicaForward:
    """One replica's forward pass in a step. It adds BEFORE_NECK and BEFORE_BATCH_NORM to the backbone's outputs."""

    def __init__(self, backbone: Backbone, at_batch_norm: Recorder | None = None) -> None:
        self.backbone = backbone
        self.batch_norm: nn.BatchNorm1d | None = None  # whose input BEFORE_BATCH_NORM last was
        self._at_neck, self._at_batch_norm = Recorder(), at_batch_norm or Recorder()
        self._hooks = [self._at_batch_norm.attach(layer) for layer in batch_norms_of_neck(backbone)]
        self._hooks.append(self._at_neck.attach(backbone.neck))

    def __call__(self, pixels: Tensor, inputs: Inputs) -> Outputs:
        """uint8 [B, H, W, 3] -> the outputs, with half precision turned into float32."""
        neck_calls = self._at_neck.calls = []
        batch_norm_calls = self._at_batch_norm.calls = []
        try:
            outputs = self._run(pixels, inputs)
        finally:
            self._at_neck.calls = self._at_batch_norm.calls = None
        if neck_calls:
            outputs.setdefault(BEFORE_NECK, neck_calls[-1][1])
        if batch_norm_calls:
            layer, before, after = batch_norm_calls[-1]
            if layer.training and outputs[FEATURES] is after and self._at_batch_norm.is_unchanged(after):
                self.batch_norm, outputs[BEFORE_BATCH_NORM] = layer, before
        # One copy of a tensor that has two names, so that its gradients add up in float32.
        full = {x: x.float() for x in dict.fromkeys(outputs.values()) if x.dtype in (torch.float16, torch.bfloat16)}
        return {name: full.get(output, output) for name, output in outputs.items()}

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _run(self, pixels: Tensor, inputs: Inputs) -> Outputs:
        return run_backbone(self.backbone, pixels, inputs)


class JoinedOutputs(Mapping[str, Tensor]):
    """A step's outputs for the whole batch. One leaves the replicas' GPUs only when it is asked for."""

    def __init__(self, names: Sequence[str], join: Callable[[str], Tensor]) -> None:
        self._names, self._join = names, join

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(f"the backbone has no output {name!r}: return it from forward, or call self.neck there")
        return self._join(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
