"""Three more classes out of each, for data such as handwriting, where a flipped image shows something else."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from .sets import Images, Labelled, Names, image_keys

_FLIPS = {
    "": None,
    " (mirrored)": Image.Transpose.FLIP_LEFT_RIGHT,
    " (upside down)": Image.Transpose.FLIP_TOP_BOTTOM,
    " (turned around)": Image.Transpose.ROTATE_180,
}


@dataclass
class _FlippedImages:
    originals: Images

    def __len__(self) -> int:
        return len(_FLIPS) * len(self.originals)

    def name(self, index: int) -> str:
        return self.originals.name(index % len(self.originals))

    def keys(self) -> np.ndarray:
        return np.tile(image_keys(self.originals), (len(_FLIPS), 1))

    def load(self, index: int) -> Image.Image:
        copy, original = divmod(index, len(self.originals))
        image, flip = self.originals.load(original), list(_FLIPS.values())[copy]
        return image if flip is None else image.transpose(flip)


def with_flipped_classes(data: Labelled) -> Labelled:
    labels = np.concatenate([data.labels + copy * len(data.class_names) for copy in range(len(_FLIPS))])
    names = Names.pack(f"{name}{suffix}" for suffix in _FLIPS for name in data.class_names)
    cameras = None if data.cameras is None else np.tile(data.cameras, len(_FLIPS))
    return Labelled(_FlippedImages(data.images), labels, names, cameras, data.source)
