"""A face detector's ONNX file, which is YuNet or SCRFD, and what its outputs mean."""

import os
from itertools import product

import numpy as np
from PIL import Image

from utils.errors import UserError, first_sentence

DETECTOR_HELP = "YuNet's or SCRFD's ONNX file, to find and align the faces in whole photos"
OVERLAP = 96  # pixels that neighbouring tiles share; a larger face is also found in the photo's next smaller copy
_TILE = 640  # if the file takes any size; this stays in the processor's cache
_STRIDES = 8, 16, 32
_YUNET = [f"{kind}_{stride}" for kind in ("cls", "obj", "bbox", "kps") for stride in _STRIDES]
_YUNET_WIDTHS, _SCRFD_WIDTHS = np.repeat([1, 1, 4, 10], 3).tolist(), np.repeat([1, 4, 10], 3).tolist()


class Detector:
    """It runs on one thread of the CPU, in the worker that decodes the photo."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        try:
            import onnxruntime
        except ImportError:
            raise UserError("--detector needs an optional package: pip install onnxruntime") from None
        way_out = "name the ONNX file of YuNet or SCRFD; docs/photos.md says where to get them"
        if not os.path.isfile(path):
            raise UserError(f"--detector {path} is no file: {way_out}")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4  # errors are raised
        try:
            self._session = onnxruntime.InferenceSession(self.path, settings, ["CPUExecutionProvider"])
            self._input, names = self._session.get_inputs()[0], [each.name for each in self._session.get_outputs()]
            self._fixed = [side if isinstance(side, int) and side > 0 else 0 for side in self._input.shape[2:]]  # H, W
            self._is_yunet = len(names) == len(_YUNET)
            self._outputs = _YUNET if set(names) == set(_YUNET) else names
            widths = [each.shape[-1] for each in self._run(np.zeros((1, 1, 3), np.uint8))[0]]
        except Exception as error:  # its errors share no other class
            raise UserError(f"--detector {path} can't be run ({first_sentence(error)[-200:]}): {way_out}") from None
        # The score that earns a closer look. YuNet's is a product of two, and so far lower for a small face.
        self.hint = 0.03 if self._is_yunet else 0.2
        if widths == _SCRFD_WIDTHS[:6]:
            raise UserError(f"--detector {path} gives no landmarks to align by: name one that does, such as det_10g")
        if widths not in (_YUNET_WIDTHS, _SCRFD_WIDTHS):
            raise UserError(f"--detector {path} does not have a face detector's outputs: {way_out}")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Detector, (self.path,)

    def __call__(self, image: Image.Image, least_score: float) -> np.ndarray:
        """float32 [n, 15] of a box's x1 y1 x2 y2, five landmarks' x y, and the score. A face may come several times."""
        pixels, faces = np.asarray(image if image.mode == "RGB" else image.convert("RGB")), []
        height, width = (side or _TILE for side in self._fixed)
        for top, left in product(_tile_starts(image.height, height), _tile_starts(image.width, width)):
            outputs, columns = self._run(pixels[top : top + height, left : left + width])
            for level, stride in enumerate(_STRIDES):
                *scores, boxes, landmarks = (each.reshape(-1, each.shape[-1]) for each in outputs[level::3])
                score = np.prod(scores, axis=0)  # [cells * predictions in a cell, 1]
                rows = np.flatnonzero(score >= least_score)
                first, second = boxes[rows, :2], boxes[rows, 2:]
                if self._is_yunet:
                    cells, corners = rows, [first - np.exp(second) / 2, first + np.exp(second) / 2]
                else:
                    cells, corners = rows // 2, [-first, second]
                y, x = np.divmod(cells, columns // stride)
                origins = np.stack([left + x * stride, top + y * stride] * 7, axis=1)  # [n, 14]
                faces.append(np.hstack([origins + np.hstack([*corners, landmarks[rows]]) * stride, score[rows]]))
        return np.concatenate(faces, dtype=np.float32)

    def _run(self, pixels: np.ndarray) -> tuple[list[np.ndarray], int]:
        """The outputs for uint8 [H, W, 3], which is padded with black and never enlarged; and the padded width."""
        height, width = (fixed or -(-side // 32) * 32 for fixed, side in zip(self._fixed, pixels.shape, strict=False))
        inputs = np.zeros((1, 3, height, width), np.float32)
        inputs[0, :, : len(pixels), : pixels.shape[1]] = pixels.transpose(2, 0, 1)[:: -1 if self._is_yunet else 1]
        feed = {self._input.name: inputs if self._is_yunet else (inputs - 127.5) / 128}
        return self._session.run(self._outputs, feed), width


def open_detector(flag: str | os.PathLike[str] | None) -> Detector | None:
    return Detector(flag) if flag and str(flag).lower() != "none" else None


def _tile_starts(length: int, tile: int) -> range:
    overlap = min(OVERLAP, tile // 2)
    return range(0, max(1, length - overlap), tile - overlap)
