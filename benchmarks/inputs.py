"""Made-up inputs for `ways_in`. Files are written into the current folder, and only if they are not there yet."""

import io
import os
import time
import zipfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import data
import export
import train
from data.formats.recordio import image_record

NETWORKS = {
    "tiny": "tiny --image_size 32 --feature_dim 128",
    "IResNet-18": "iresnet18 --image_size 112 --feature_dim 512",
    "MobileFaceNet": "mobilefacenet --image_size 112 --feature_dim 512",
    "ResNet-50": "resnet50 --image_size 256x128 --feature_dim 512",
    "DINOv2-S": "timm:vit_small_patch14_dinov2.lvd142m --image_size 112 --feature_dim 384",
}


def kept(suffix: str = "") -> Callable[[Callable[..., None]], Callable[..., Path]]:
    """Turns `write(path, *arguments)` into a function of those arguments that gives the path."""

    def decorate(write: Callable[..., None]) -> Callable[..., Path]:
        @wraps(write)
        def path_of(*arguments: object) -> Path:
            path = Path("-".join([write.__name__, *map(str, arguments)]) + suffix).absolute()
            if not path.exists():
                write(path, *arguments)
                os.sync()
                time.sleep(2)  # an index is not cached while its files may still be changing
            return path

        return path_of

    return decorate


@kept()
def crops(root: Path, count: int, first_identity: int) -> None:
    """20 JPEGs of each identity, at 112x112 and with some grain, so that each has about 6 KiB like an aligned face."""
    drawn, draw = data.builtin_training_set(first_identity + count // 20 + 2), np.random.default_rng(first_identity)
    for index in range(count):
        own = np.flatnonzero(drawn.labels == (label := first_identity + index // 20))
        pixels = np.asarray(drawn.images.load(int(own[index % len(own)])).resize((112, 112)))
        grainy = (pixels + 4 * draw.standard_normal(pixels.shape, np.float32)).clip(0, 255).astype(np.uint8)
        (root / f"person {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(grainy).save(root / f"person {label}/{index}.jpg", quality=95)


def files_in(root: Path) -> list[Path]:
    return sorted(root.rglob("*.jpg"))


@kept(".zip")
def zipped(path: Path, count: int) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for file in files_in(crops(count, 0)):
            archive.write(file, f"{file.parent.name}/{file.name}")


@kept()
def photos(root: Path, count: int) -> None:
    """4000x3000 pixels with detail at every scale, so that each is as large as a camera's: about 2.5 MB."""
    draw, pixels = np.random.default_rng(0), np.full((3000, 4000, 3), 128, np.float32)
    for width, deviation in [(8, 40), (32, 20), (128, 10), (1024, 7), (4000, 4)]:
        noise = draw.normal(128, deviation, (width * 3 // 4, width, 3)).clip(0, 255).astype(np.uint8)
        pixels += np.asarray(Image.fromarray(noise).resize((4000, 3000)), np.float32) - 128
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
    root.mkdir()
    for index in range(count):
        (root / f"{index}.jpg").write_bytes(file.getvalue())


@kept(".rec")
def records(path: Path, count: int) -> None:
    """Each image is one pixel of its own colour, and each identity has 50."""
    with open(path, "wb") as file:
        file.writelines(image_record(i, i // 50, b"P6 1 1 255\n" + i.to_bytes(3, "big")) for i in range(count))


@kept(".txt")
def listing(path: Path, count: int) -> None:
    """A list of images, of which only the first exists."""
    path.write_text("".join(f"listed/{i // 10:07}/{i:08}_aligned.jpg {i // 10}\n" for i in range(count)))
    Path("listed/0000000").mkdir(parents=True, exist_ok=True)
    Path("listed/0000000/00000000_aligned.jpg").touch()


@kept()
def run(path: Path, network: str, images: int) -> None:
    """Only the tiny network learns anything."""
    steps = "--max_steps 300 --batch_size 64" if network == "tiny" else "--max_steps 20 --batch_size 4"
    flags = f"--gpus cpu --pretrained none --backbone {NETWORKS[network]} {steps}".split()
    train.main([*flags, "--data_path", str(crops(images, 0)), "--out_dir", str(path)])


@kept(".onnx")
def exported(path: Path, network: str) -> None:
    export.main(["--checkpoint", str(run(network, 2000)), "--out", str(path)])


def vectors(count: int, seed: int, feature_dim: int = 512) -> tuple[Tensor, np.ndarray]:
    """And their labels. The identities have a long tail of sizes, and come in families of lookalikes."""
    torch.manual_seed(seed)
    labels = np.arange(count).repeat(np.random.default_rng(seed).lognormal(1.5, 1.2, count).astype(int) + 1)[:count]
    families = torch.randn(1 + labels.max() // 20, feature_dim).repeat_interleave(20, 0)
    centers, features = F.normalize(0.7 * families + torch.randn_like(families)), torch.randn(count, feature_dim)
    labels = np.random.default_rng(seed).permutation(labels)
    for rows, own in zip(features.split(4096), torch.from_numpy(labels).split(4096), strict=True):
        F.normalize(F.normalize(rows) * (0.6 + 2 * torch.rand(len(rows), 1)) + centers[own], out=rows)
    return features, labels
