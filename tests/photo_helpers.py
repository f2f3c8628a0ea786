"""Photos whose faces are bright blue squares, a made-up detector that finds those, and a model that names them."""

import warnings

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils._python_dispatch import _disable_current_modes

from data.alignment import TEMPLATE

HALVES = ["--mean", 0.5, 0.5, 0.5, "--std", 0.5, 0.5, 0.5]


def face_of(person, side=112):
    """Red and green tell whose it is."""
    pixels = np.random.default_rng(person).integers(0, 180, (4, 4, 3), dtype=np.uint8)
    pixels[..., 2] = 255
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)


def photo_with(faces, size=(640, 480), path=None):
    """`faces` are a person, the left, the top and the side."""
    photo = Image.new("RGB", size, (230, 120, 140))
    for person, left, top, side in faces:
        photo.paste(face_of(person, side), (left, top))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        photo.save(path)
    return photo


def boxes_of(faces):
    return np.array([[left, top, left + side, top + side] for _, left, top, side in faces])


class Squares(torch.nn.Module):
    """It measures the blue run through each cell's corner, and encodes that as the two published networks do."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, images):
        blue = images[:, :1] if self.kind == "yunet" else images[:, 2:] * 128 + 127.5
        outside, by_stride = (blue < 198).float(), []
        for stride in (8, 16, 32):
            (x, left, right), (y, top, bottom) = (self.run(outside, axis, stride) for axis in (3, 2))
            width, height = (right - left).clamp(min=1), (bottom - top).clamp(min=1)
            score = 0.9 * ((width >= 10) & (width <= 300) & ((width - height).abs() < width / 5)).float()
            points = [[left + (u + 0.5) * width / 112 - x, top + (v + 0.5) * height / 112 - y] for u, v in TEMPLATE]
            landmarks = [(each - 0.5) / stride for point in points for each in point]
            if self.kind == "yunet":
                center = [((left + right) / 2 - x) / stride, ((top + bottom) / 2 - y) / stride]
                parts = [[score / 0.95], [0 * score + 0.95], [*center, (width / stride).log(), (height / stride).log()]]
                parts.append(landmarks)
            else:
                distances = [each / stride for each in (x - left, y - top, right - x, bottom - y)]
                parts = [[score], distances, landmarks]
                parts = [[0 * each for each in part] + part if stride != 16 else part * 2 for part in parts]
            by_stride.append([torch.stack(part, 4) for part in parts])
        widths = {"yunet": [1, 1, 4, 10], "no landmarks": [1, 4]}.get(self.kind, [1, 4, 10])
        batch = [] if self.kind == "scrfd" else [1]
        return tuple(each[part].reshape(*batch, -1, width) for part, width in enumerate(widths) for each in by_stride)

    def run(self, outside, axis, stride):
        place, kernel = torch.ones_like(outside).cumsum(axis) - 1, (1, 302) if axis == 3 else (302, 1)
        before, after = ((301, 0, 0, 0), (0, 301, 0, 0)) if axis == 3 else ((0, 0, 301, 0), (0, 0, 0, 301))
        start = F.max_pool2d(F.pad(outside * (place + 1), before), kernel, stride)
        end = 9999 - F.max_pool2d(F.pad(outside * (9999 - place), after), kernel, stride)
        return place[:, :, ::stride, ::stride], start, end


def write_onnx(network, path, size, axes, outputs=None):
    with warnings.catch_warnings(action="ignore"), _disable_current_modes():  # tracing fails under vgpu's mode
        names = {"input_names": ["input"], "output_names": outputs, "dynamic_axes": {"input": axes}}
        torch.onnx.export(network, (torch.zeros(1, 3, *size),), path, dynamo=False, opset_version=13, **names)
    return path


def write_detector(path, kind, fixed=None):
    names = [f"{part}_{stride}" for part in ("cls", "obj", "bbox", "kps") for stride in (8, 16, 32)]
    axes = {} if fixed else {2: "height", 3: "width"}
    return write_onnx(Squares(kind), path, fixed or (64, 64), axes, names if kind == "yunet" else None)


def write_model(path, size=(32, 32)):
    """Its features are the means of 4x4 blocks."""
    pool = torch.nn.AvgPool2d((size[0] // 4, size[1] // 4))
    return write_onnx(torch.nn.Sequential(pool, torch.nn.Flatten()), path, size, {0: "batch"})


def features_of(people):
    """What that model gives for their faces."""
    blocks = np.stack([np.asarray(face_of(person, 4)).transpose(2, 0, 1).flatten() / 127.5 - 1 for person in people])
    return blocks / np.linalg.norm(blocks, axis=1, keepdims=True)


def write_blocks(root, people, views, noise=25, name="p{}".format):
    """Crops for that model: each person's colours, which differ a little from view to view. Gives the paths."""
    for person in people:
        (root / name(person)).mkdir(parents=True, exist_ok=True)
        colours = np.random.default_rng(person).integers(40, 216, (4, 4, 3))
        for view in views:
            pixels = (colours + np.random.default_rng([person, view]).normal(0, noise, (4, 4, 3))).clip(0, 255)
            image = Image.fromarray(pixels.astype(np.uint8)).resize((32, 32), Image.Resampling.NEAREST)
            image.save(root / name(person) / f"{view}.png")
    return sorted(root.glob("*/*.png"))
