"""The loader's whole CPU time for an image, its worker's included, beside Pillow's decoding alone."""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import data

from .data_path import jpeg
from .measure import hardware, markdown


def photo(index: int) -> bytes:
    """2000x1500 with detail at every scale, so that it is as large as a camera's: about 650 KiB."""
    draw, pixels = np.random.default_rng(index), np.full((1500, 2000, 3), 128, np.float32)
    for width, deviation in [(8, 40), (32, 20), (128, 10), (512, 7), (2000, 4)]:
        noise = draw.normal(128, deviation, (width * 3 // 4, width, 3)).clip(0, 255).astype(np.uint8)
        pixels += np.asarray(Image.fromarray(noise).resize((2000, 1500)), np.float32) - 128
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def cpu_seconds() -> float:
    """Of this process, and of the workers that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def compare(encoded: list[bytes], batch_size: int, steps: int, rounds: int) -> dict[str, object]:
    """Pillow reads from memory. The loader reads files, mirrors half and hands over batches."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for index in range(max(batch_size, len(encoded))):
            Path(folder, "set", str(index % 2)).mkdir(parents=True, exist_ok=True)
            Path(folder, "set", str(index % 2), f"{index}.jpg").write_bytes(encoded[index % len(encoded)])
        images = data.open_training_set(Path(folder, "set"))
        order = data.Order(data.BatchSampler(images.labels, batch_size, 0), len(images.labels), batch_size, 0)
        augmentation = data.Augmentation((112, 112), flip=0.5)

        def load(steps: int, workers: int) -> float:
            start, wanted = cpu_seconds(), range(1, steps + 1)
            with data.training_batches(images, order, augmentation, wanted, data.Workers(workers)) as batches:
                for _ in batches:
                    pass
            return cpu_seconds() - start

        def decode(finish: Callable[[Image.Image], object]) -> float:
            start = cpu_seconds()
            for index in range(batch_size * steps):
                finish(Image.open(io.BytesIO(encoded[index % len(encoded)])))
            return cpu_seconds() - start

        ways = {
            "Pillow, to an image": lambda: decode(lambda image: image.load()),
            "Pillow, to an array": lambda: decode(np.asarray),
            "the loader": lambda: load(steps, workers=0),
            "the loader, with a worker": lambda: load(steps + 1, workers=1) - load(1, workers=1),  # less its start
        }
        seconds = [[way() for way in ways.values()] for _ in range(rounds)]
    times = 1e6 * np.median(seconds, axis=0) / (batch_size * steps)
    return {"KiB": len(encoded[0]) / 1024} | {f"{name}, µs": each for name, each in zip(ways, times, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each, of which the median counts")
    rounds = parser.parse_args().rounds
    rows = [
        {"JPEG": "112x112"} | compare(list(map(jpeg, range(100))), batch_size=512, steps=20, rounds=rounds),
        {"JPEG": "2000x1500"} | compare(list(map(photo, range(4))), batch_size=16, steps=6, rounds=rounds),
    ]
    print(hardware([torch.device("cpu")]), markdown(rows), sep="\n\n")


if __name__ == "__main__":
    main()
