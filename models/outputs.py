"""Calling a backbone: the inputs that go in beside the images, and the outputs that come back by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from utils.errors import UserError

from .backbone import Backbone

FEATURES, BEFORE_NECK = "features", "before_neck"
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
    features = outputs.get(FEATURES)
    if not (isinstance(features, Tensor) and features.dim() == 2):
        raise UserError(
            f"the backbone's forward returns {_described(returned)}: return the features [B, D], "
            'or a dict such as {"features": features, "quality": quality}'
        )
    for name, output in outputs.items():
        if not (isinstance(output, Tensor) and output.shape[:1] == images.shape[:1]):
            raise UserError(
                f"the backbone's output {name!r} is {_described(output)} for {len(images)} images: "
                "return a tensor with a row for each image, and take any mean in compute_loss"
            )
    return outputs  # type: ignore[return-value]


def features_of(backbone: Backbone, images: Tensor, inputs: Inputs) -> Tensor:
    """[B, D]. In evaluation mode, that is the embedding."""
    return outputs_of(backbone, images, inputs)[FEATURES]


@contextmanager
def after_the_neck(backbones: Sequence[Backbone]) -> Iterator[None]:
    """The embedding is then what the head saw in training, so it can be compared with centres."""
    usually = backbones[0].embed_before_neck
    try:
        for backbone in backbones:
            backbone.embed_before_neck = False
        yield
    finally:
        for backbone in backbones:
            backbone.embed_before_neck = usually


class NeckListener:
    """A hook that stays on a replica's neck. It does not refer to the backbone, which would make a cycle."""

    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, Tensor]] | None = None  # the neck's input and output, while someone listens

    def __call__(self, neck: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> None:
        if self.calls is not None:
            self.calls.append((arguments[0], result))

    def is_unchanged(self, result: Tensor) -> bool:
        """Whether nothing has changed the neck's last output in place."""
        return not result.is_inference() and result._version == 0


def run_backbone(backbone: Backbone, pixels: Tensor, inputs: Inputs) -> Outputs:
    return outputs_of(backbone, backbone.normalize(pixels), inputs)


class PixelsToOutputs:
    """One replica's forward pass in a step. What it passes to its neck becomes the output "before_neck".

    Features that come straight from a BatchNorm neck in training are marked, and `Replicas` then computes them again
    with the statistics of the whole batch.
    """

    def __init__(self, backbone: Backbone, listener: NeckListener | None = None) -> None:
        self.backbone, self._listener = backbone, listener or NeckListener()
        self._hook = backbone.neck.register_forward_hook(self._listener, prepend=True)

    def __call__(self, pixels: Tensor, inputs: Inputs) -> Outputs:
        """uint8 [B, H, W, 3] -> the outputs, with half precision turned into float32."""
        backbone = self.backbone
        calls: list[tuple[Tensor, Tensor]] = []
        self._listener.calls = calls
        try:
            outputs = self._run(pixels, inputs)
        finally:
            self._listener.calls = None
        from_batch_norm = False
        if calls:
            before, after = calls[-1]
            is_straight = outputs.setdefault(BEFORE_NECK, before) is before and outputs[FEATURES] is after
            if is_straight and type(backbone.neck) is nn.BatchNorm1d and backbone.neck.training:
                from_batch_norm = self._listener.is_unchanged(after)
        outputs = {name: _in_full_precision(output) for name, output in outputs.items()}
        outputs[FEATURES].from_batch_norm = from_batch_norm  # type: ignore[attr-defined]
        return outputs

    def close(self) -> None:
        self._hook.remove()

    def _run(self, pixels: Tensor, inputs: Inputs) -> Outputs:
        return run_backbone(self.backbone, pixels, inputs)


class JoinedOutputs(Mapping[str, Tensor]):
    """A step's outputs for the whole batch. One leaves the replicas' GPUs only when it is asked for."""

    def __init__(self, names: Sequence[str], join: Callable[[str], Tensor]) -> None:
        self._names, self._join = names, join

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            way_out = "call self.neck in its forward" if name == BEFORE_NECK else "return it from forward, in a dict"
            raise UserError(f"the backbone has no output {name!r}, but only {', '.join(self)}: {way_out}")
        return self._join(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self._join(name) if name in self else default

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _in_full_precision(output: Tensor) -> Tensor:
    return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict of {', '.join(f'{name!r}: {_described(each)}' for name, each in value.items())}"
    return f"a {type(value).__name__}"
