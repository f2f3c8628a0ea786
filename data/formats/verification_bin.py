"""InsightFace's .bin files: a pickle of (2P encoded images, P booleans).

A pickle can run any code that it names, and even NumPy's constructors trust their arguments. So
the few names that ordinary files hold are answered by stand-ins, which only collect bytes.
"""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from utils.errors import UserError

from ..images import EncodedImages
from ..sets import Pairs


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code
        if self.code not in ("b1", "u1", "i1", "i2", "i4", "i8", "f4", "f8", "O8"):
            raise ValueError(f"it holds an array of type {self.code!r}")

    def __setstate__(self, state: object) -> None:
        """Ignores the byte order, which can't change whether a flag is zero."""


class _Array:
    def __init__(self, *_: object) -> None:
        self.values: Any = None

    def __setstate__(self, state: tuple) -> None:
        *_, dtype, _, raw = state
        self.values = raw if isinstance(raw, list) else np.frombuffer(raw, dtype.code)


_CONSTRUCTORS = {
    "multiarray._reconstruct": _Array,
    "multiarray.scalar": lambda dtype, raw: np.frombuffer(raw, dtype.code)[0],
    "numeric._frombuffer": lambda raw, dtype, *_: np.frombuffer(raw, dtype.code),
}
_STAND_INS: dict[str, Any] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    **{f"numpy.{core}.{name}": stand_in for core in ("core", "_core") for name, stand_in in _CONSTRUCTORS.items()},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS:
            raise ValueError(f"it names {module}.{name}, which could run code, and was refused")
        return _STAND_INS[f"{module}.{name}"]


def read_bin(path: Path) -> Pairs:
    try:
        raw = path.read_bytes()
        # The unpickler allocates whatever a length or a memo index says. This pass believes neither.
        for position, (opcode, argument, _) in enumerate(pickletools.genops(raw)):
            if opcode.name.endswith("PUT") and int(argument or 0) > position + 1:
                raise ValueError("its memo is damaged")
            if opcode.name == "FRAME" and int(argument or 0) > len(raw):
                raise ValueError("it is cut off")
        images, flags = map(_values, _Unpickler(io.BytesIO(raw), encoding="bytes").load())
        encoded = [np.frombuffer(_values(image), np.uint8) for image in images]
        if not all(isinstance(flag, int | float | np.number | np.bool_) for flag in flags):
            raise ValueError("its second part is not a list of booleans")
        if not encoded or len(encoded) != 2 * len(flags):
            raise ValueError(f"it has {len(encoded)} images for {len(flags)} pairs")
        starts = np.cumsum([0, *map(len, encoded)])
        if starts[-1] > 1000 * len(raw):
            raise ValueError("it repeats its images past all reason")
    except Exception as error:  # damaged pickles raise nearly every kind
        raise UserError(f"{path} is not a verification .bin: {error}; fetch it again from a source you trust") from None
    pairs = np.arange(len(encoded)).reshape(-1, 2)
    return Pairs(EncodedImages(str(path), np.concatenate(encoded), starts), pairs, np.array(flags) != 0)


def _values(value: Any) -> Any:
    return value.values if isinstance(value, _Array) else value
