"""The loader beside torchvision's ImageFolder, the opening of large data sets, and the scoring of a gallery."""

import argparse
import io
import os
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import data
from utils.evaluation.retrieval import Embedded, retrieve

from .measure import forget_peak, hardware, markdown, peak_mib

CPU = [torch.device("cpu")]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def jpeg(index: int) -> bytes:
    """112x112 with some grain, so that it is as large as an aligned face: about 6 KiB."""
    drawn = np.asarray(data.builtin_training_set(1000).images.load(index).resize((112, 112)))
    grainy = (drawn + np.random.default_rng(index).normal(0, 4, drawn.shape)).clip(0, 255).astype(np.uint8)
    Image.fromarray(grainy).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def loading(root: Path, workers: int, count: int = 12_800, batch_size: int = 128) -> list[dict]:
    encoded = [jpeg(index) for index in range(100)]
    for index in range(count):
        (root / str(index // 100)).mkdir(parents=True, exist_ok=True)
        (root / str(index // 100) / f"{index}.jpg").write_bytes(encoded[index % 100])

    def ours() -> int:
        images = data.open_training_set(root)
        order = data.Order(data.BatchSampler(images.labels, batch_size, 0), len(images.labels), batch_size, 0)
        augmentation = data.Augmentation((112, 112), flip=0.5)
        steps = range(1, order.steps_per_epoch + 1)
        with data.training_batches(images, order, augmentation, steps, data.Workers(workers)) as batches:
            return sum(1 for _ in batches)

    def image_folder() -> int:
        usual = [transforms.Resize((112, 112)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        images = datasets.ImageFolder(root, transforms.Compose([*usual, transforms.Normalize([0.5] * 3, [0.5] * 3)]))
        return sum(1 for _ in DataLoader(images, batch_size, shuffle=True, num_workers=workers))

    ways = {"shardhead": ours, "ImageFolder": image_folder}
    return [{"loader": name, "images a second": count / min(map(seconds, [way] * 3))} for name, way in ways.items()]


def opening(root: Path, count: int) -> list[dict]:
    """The records hold four bytes in place of an image: this times the index, and not the disk."""
    with (
        open(root / "train.rec", "wb") as rec,
        open(root / "train.idx", "w") as idx,
        open(root / "list.txt", "w") as txt,
    ):
        for index in range(count):
            idx.write(f"{index}\t{rec.tell()}\n")
            rec.write(struct.pack("<IIIfQQI", 0xCED7230A, 28, 0, index // 50, index, 0, 0))
            txt.write(f"images/{index // 10:07}/{index:08}_aligned.jpg {index // 10}\n")
    (root / "images/0000000").mkdir(parents=True)
    (root / "images/0000000/00000000_aligned.jpg").touch()
    time.sleep(2)  # an index is not cached while its files may still be changing
    rows = []
    for name in ("list.txt", "train.rec"):
        before, size = forget_peak(), (root / name).stat().st_size / 2**20
        first, again = (seconds(lambda: data.open_training_set(root / name)) for _ in range(2))  # noqa: B023
        memory = {"file MiB": size, "growth of the peak, MiB": peak_mib(CPU) - before}
        rows.append({"index": name, "records": count, "first s": first, "cached s": again} | memory)
    return rows


def scoring() -> list[dict]:
    rows = []
    for queries, gallery, identities in [(3368, 19_732, 751), (1000, 1_000_000, 50_000)]:  # the first is Market-1501's
        sets = [
            Embedded(
                F.normalize(x := torch.randn(n, 128), out=x), torch.randint(identities, (n,)), torch.randint(6, (n,))
            )
            for n in (queries, gallery)
        ]
        before, took = peak_mib(CPU), seconds(lambda: retrieve(sets[0], sets[1], CPU).scores)  # noqa: B023
        rows.append(
            {"queries": queries, "gallery": gallery, "s": took, "MiB beyond the features": peak_mib(CPU) - before}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--num_workers", type=int, default=2, help="for both loaders")
    parser.add_argument("--records", type=int, default=10_000_000, help="in the large data sets")
    args = parser.parse_args()
    print(hardware(CPU), markdown(scoring()), sep="\n\n", end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        print(markdown(loading(Path(folder, "jpegs"), args.num_workers)), end="\n\n")
        print(markdown(opening(Path(folder), args.records)))


if __name__ == "__main__":
    main()
