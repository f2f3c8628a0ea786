"""An ONNX file, ours or anyone's, as a model that embeds pixels."""

import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data import Identities
from models.on_cpu import images_at_once
from utils.errors import UserError
from utils.messages import note, warn

_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


class OnnxModel:
    def __init__(self, path: str, devices: list[torch.device], output: str | None = None, bgr: bool = False) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise UserError(f"{path}: ONNX needs an optional package: pip install onnxruntime") from None
        self.path, self.devices = path, devices  # scoring uses all the devices, and the model only the first
        self._channels = slice(None, None, -1 if bgr else 1)
        providers: list[Any] = ["CPUExecutionProvider"]
        if devices[0].type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": devices[0].index, "use_tf32": 0}))
        elif devices[0].type == "cuda":
            note(f"{path} runs on the CPU; for a GPU, install onnxruntime-gpu in place of onnxruntime")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4  # errors are raised
        try:
            self._session = onnxruntime.InferenceSession(path, settings, providers)
        except Exception as error:  # its errors share no other class
            raise UserError(
                f"{path} can't be loaded ({_gist(error)}): export it again, or update onnxruntime"
            ) from None
        self._session.disable_fallback()  # or a failure on the GPU would move it to the CPU halfway through
        self._on_gpu = "CUDAExecutionProvider" in self._session.get_providers()
        if len(providers) > 1 and not self._on_gpu:
            warn(
                f"{path} runs on the CPU, because ONNX Runtime can't load its CUDA provider: install the CUDA and "
                "cuDNN versions that your onnxruntime-gpu was built for"
            )

        self.input_names: dict[str, list[str] | None] = self.preprocessing().get("inputs", {})
        self._input, *further = self._session.get_inputs()
        self._fed = [each.name for each in further]  # the exporter drops an input that only training uses
        others = set(self._fed) - self.input_names.keys()
        shape = [side if isinstance(side, int) and side > 0 else None for side in self._input.shape]
        if others or len(shape) != 4 or 3 not in (shape[1], shape[3]) or self._input.type not in _INPUT_TYPES:
            found = ", ".join(f"{each.type} {each.shape}" for each in self._session.get_inputs())
            raise UserError(f"{path} takes {found}: export it with one input of floats, [batch, 3, H, W]")
        self._channels_first, self._batch_size = shape[1] == 3, shape[0]
        height, width = shape[2:] if self._channels_first else shape[1:3]
        self.size = (height, width) if height and width else None
        names = [each.name for each in self._session.get_outputs()]
        if output and output not in names:
            raise UserError(f"--onnx_output {output}: {path} has no such output; name one of {', '.join(names)}")
        self._outputs = [output] if output else names  # the first pass leaves one of them

    def preprocessing(self) -> dict[str, Any]:
        """The preprocessing that export.py has stored in the file. It is empty for any other file."""
        stored = self._session.get_modelmeta().custom_metadata_map
        is_ours = stored.keys() >= {"format_version", "divide_by", "add_mirror", "mean", "std", "channels"}
        wanted = stored.keys() & {"mean", "std", "add_mirror", "inputs", "expects_crops"}
        return {key: json.loads(stored[key]) for key in wanted} if is_ours else {}

    def trained(self) -> list[Identities]:
        """The sample of its training images that export.py has stored, if any."""
        stored = self._session.get_modelmeta().custom_metadata_map
        if not (self.preprocessing() and "trained_on" in stored):
            return []
        sample = json.loads(stored["trained_on"])
        return [Identities.nameless(np.frombuffer(b64decode(sample["checksums"]), "<i8"), sample["share"])]

    def set_pixel_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self._mean, self._std = (np.array(each, np.float32)[:, None, None] for each in (mean, std))

    def embed(self, images: Tensor, mirror: bool, columns: Mapping[str, Tensor]) -> list[Tensor]:
        pixels = images.numpy().transpose(0, 3, 1, 2)
        views = [pixels, pixels[..., ::-1]] if mirror else [pixels]
        return [torch.from_numpy(np.sum([self._run(view, columns) for view in views], axis=0))]

    def _run(self, pixels: np.ndarray, columns: Mapping[str, Tensor]) -> np.ndarray:
        """uint8 [B, 3, H, W] -> [B, D]."""
        at_once, parts = len(pixels) if self._on_gpu else 4 * images_at_once(*pixels.shape[2:]), []
        for start in range(0, len(pixels), self._batch_size or at_once):
            size = self._batch_size or min(at_once, len(pixels) - start)
            rows = np.arange(start, start + size).clip(max=len(pixels) - 1)  # a fixed batch is filled with repeats
            inputs = np.divide(pixels[rows], np.float32(255), order="C")
            inputs -= self._mean
            inputs /= self._std
            inputs = inputs[:, self._channels].transpose((0, 1, 2, 3) if self._channels_first else (0, 2, 3, 1))
            feed = {self._input.name: np.ascontiguousarray(inputs, _INPUT_TYPES[self._input.type])}
            feed |= {title: columns[title].numpy()[rows] for title in self._fed}
            try:
                names = self._outputs
                outputs = dict(zip(names, self._session.run(names, feed), strict=True))
            except Exception as error:
                raise UserError(f"{self.path} fails ({_gist(error)}): try --batch_size 1, or --image_size") from None
            parts.append(self._features_in(outputs, size).reshape(size, -1).astype(np.float32))
        return np.concatenate(parts)[: len(pixels)]

    def _features_in(self, outputs: dict[str, np.ndarray], images: int) -> np.ndarray:
        """The only output that is a vector for each image."""
        shapes = {name: np.shape(each) for name, each in outputs.items()}
        vectors = [
            name for name, shape in shapes.items() if shape[:1] == (images,) and sum(n > 1 for n in shape[1:]) == 1
        ]
        if len(vectors) != 1:
            found = " and ".join(f"{name} {list(shapes[name])}" for name in vectors or shapes)
            way_out = "name the embedding with --onnx_output" if vectors else "export it with one vector for each image"
            raise UserError(f"{self.path} gives {found}: {way_out}")
        self._outputs = vectors
        return outputs[vectors[0]]


def _gist(error: Exception) -> str:
    return str(error).splitlines()[0].rpartition(" : ")[2][:200]
