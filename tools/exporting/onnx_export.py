"""A backbone as an ONNX file that old runtimes load, and that says nothing about the machine that wrote it."""

import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from models import Backbone, features_of
from models.probe import made_up_inputs
from utils.errors import UserError

OPSETS = range(9, 21)  # opset 21 needs IR version 10, which ONNX Runtime refuses before 1.18
DEFAULT_OPSET = 18  # the lowest that PyTorch's current exporter writes
INSIGHTFACE_SIZE = (112, 112)


class _Renormalize(nn.Module):
    """From pixels between -1 and 1 to pixels with the given statistics."""

    gain: Tensor
    offset: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        means, stds = (torch.tensor(values).view(1, -1, 1, 1) for values in (mean, std))
        self.register_buffer("gain", 0.5 / stds)
        self.register_buffer("offset", (0.5 - means) / stds)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.gain + self.offset


class _OnlyFeatures(nn.Module):
    """The backbone as the exporters need it: with positional inputs, and the features as its only output."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.titles = backbone, list(backbone.input_names)

    def forward(self, *inputs: Tensor) -> Tensor:
        images, *columns = inputs
        return features_of(self.backbone, images, dict(zip(self.titles, columns, strict=True)))


def for_insightface(backbone: Backbone) -> Backbone:
    """The same model for pixels given as (x - 127.5) / 127.5."""
    half = [0.5, 0.5, 0.5]
    if backbone.mean == backbone.std == half:
        return backbone
    # Not merged into the first convolution, whose zero padding would then stand for another colour.
    return Backbone(nn.Sequential(_Renormalize(backbone.mean, backbone.std), backbone), mean=half, std=half).eval()


def onnx_file(backbone: Backbone, size: tuple[int, int], opset: int, metadata: Mapping[str, object]) -> bytes:
    import onnx

    try:
        model = _exported(backbone, torch.zeros(2, 3, *size), opset)
        written = next(entry.version for entry in model.opset_import if not entry.domain)
        if written != opset:
            raise ValueError(f"PyTorch wrote opset {written}")  # it only warns when it can't convert
        _make_portable(model)
        model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        content = model.SerializeToString()
        onnx.checker.check_model(content, full_check=True)
    except Exception as error:  # the exporters raise errors of every kind
        raise unreachable(opset, error) from None
    return content


def unreachable(opset: int, error: BaseException) -> UserError:
    while error.__cause__:  # the outer ones only say which stage failed
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    way_out = "try another --opset, or export a .pt" if opset == DEFAULT_OPSET else f"try --opset {DEFAULT_OPSET}"
    return UserError(f"--opset {opset}: this backbone can't be written with it ({cause}); {way_out}")


def _exported(backbone: Backbone, images: Tensor, opset: int) -> Any:
    import onnx

    network, inputs = _OnlyFeatures(backbone).eval(), {"images": images}
    inputs |= made_up_inputs(backbone.input_names, len(images))
    arguments = tuple(inputs.values())
    common: dict[str, Any] = {"input_names": list(inputs), "output_names": ["features"], "opset_version": opset}
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # export.py checks the result instead
        if opset >= DEFAULT_OPSET:
            shapes = (tuple({0: "batch"} for _ in inputs),)
            program = torch.onnx.export(network, arguments, dynamic_shapes=shapes, dynamo=True, verbose=False, **common)
            assert program is not None
            return program.model_proto
        # ONNX's converter can't take BatchNorm or Reshape far down, but the TorchScript exporter writes old opsets.
        file: Any = io.BytesIO()
        axes = {name: {0: "batch"} for name in (*inputs, "features")}
        with _without_stdout():
            torch.onnx.export(network, arguments, file, dynamic_axes=axes, dynamo=False, **common)
        return onnx.load_from_string(file.getvalue())


@contextmanager
def _without_stdout() -> Iterator[None]:
    """When the TorchScript exporter fails, its C++ code prints the whole graph, whatever `verbose` says."""
    sys.stdout.flush()
    with open(os.dup(1), "wb") as original, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 1)


def _make_portable(model: Any) -> None:
    import onnx

    for number, part in enumerate(_parts(model)):
        for field in ("doc_string", "metadata_props"):  # they hold stack traces, with paths
            if hasattr(part, field):
                part.ClearField(field)
        if isinstance(part, onnx.NodeProto):
            # The insightface package feeds 0 to 255 if early nodes' names start with Sub and Mul.
            part.name = f"node_{number}_{part.op_type}"
            if part.op_type == "AveragePool":
                _average_only_pixels(part)


def _average_only_pixels(pool: Any) -> None:
    """With count_include_pad, old runtimes count a window's overhang (ceil_mode) as zeros, and PyTorch does not."""
    attributes = {attribute.name: attribute for attribute in pool.attribute}
    is_padded = "pads" in attributes and any(attributes["pads"].ints)
    if "count_include_pad" in attributes and not is_padded:
        attributes["count_include_pad"].i = 0


def _parts(message: Any) -> Iterator[Any]:
    """A protobuf message and all those inside it, which reaches subgraphs and functions too."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            messages = [value] if hasattr(value, "ListFields") else value
            for inner in messages:
                yield from _parts(inner)
