"""The content of a file from torch.save or safetensors. No code that the file names is imported or run."""

import json
import os
import pickle
import warnings
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from torch import Tensor

from utils.errors import UserError, first_sentence

_SAFETENSORS_TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
}  # fmt: skip


def read_file(path: str | Path, source: str | None = None) -> Any:
    """Tensors come back on the CPU, and objects of other libraries as `Placeholder`s. Errors name `source`."""
    source = source or str(path)
    if str(path).lower().endswith(".onnx"):
        way_out = "name the model's PyTorch weights, or give this file to evaluate.py or identify.py as --checkpoint"
        raise UserError(f"{source} is an ONNX file, which can be scored but not trained on: {way_out}")
    try:
        with open(path, "rb") as file:
            return _content(file, source)
    except OSError as error:
        raise UserError(f"{source}: {error.strerror}; name a file of weights") from None


class Placeholder(dict[Any, Any]):
    """An inert stand-in for an unknown class, function or object, which keeps only its items and attributes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *args: Any) -> "Placeholder":
        return Placeholder()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, item: Any) -> None:
        self[len(self)] = item


class _Unpickler(pickle.Unpickler):
    """Builds only tensors and plain containers, and makes every other name in the pickle a `Placeholder`."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                return lambda *args: getattr(torch._utils, name)(*args)  # wrapped, as a pickle can set attributes
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild, _, args, state: rebuild(*args)
            case "torch.storage", "UntypedStorage":
                return SimpleNamespace(dtype=torch.uint8)
            case "torch", _ if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
        return type(f"{module}.{name}", (Placeholder,), {})


def _content(file: BinaryIO, source: str) -> Any:
    is_safetensors = file.read(9)[8:] == b"{"
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _safetensors(file) if is_safetensors else _torch_file(file)
    except Exception as error:  # damaged files raise nearly every kind
        raise UserError(
            f"{source} is damaged, or is in another format than torch.save's and safetensors, such as TorchScript "
            f"({first_sentence(error)[:200]}): fetch it again, or save a state dict with torch.save"
        ) from None


def _torch_file(file: BinaryIO) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # TorchScript fails with another error, and must: the load below would run it
        file.seek(0)
    restricted = SimpleNamespace(
        __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    # latin1 reads the NumPy arrays of Python 2.
    return torch.load(file, map_location="cpu", weights_only=False, pickle_module=restricted, encoding="latin1")


def _safetensors(file: BinaryIO) -> dict[str, Tensor]:
    """The format is the header's length in 8 bytes, the header in JSON, and the tensors' bytes."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    start, tensors = file.tell(), {}
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        if not 0 <= first <= end <= os.fstat(file.fileno()).st_size - start:
            raise EOFError(name)
        file.seek(start + first)
        data, dtype = bytearray(file.read(end - first)), _SAFETENSORS_TYPES[entry["dtype"]]
        values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        tensors[name] = values.reshape(entry["shape"])
    return tensors
