"""What grows with the data: an epoch's P x K order, saving a large head, and embedding many images."""

import argparse
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import data
import embed
import train
from models import Backbone, register
from utils.checkpoint.state import TrainingState
from utils.checkpoint.storage import write_checkpoint
from utils.devices import parse_devices
from utils.nodes import Nodes
from utils.training.flags import parse_options

from .data_path import CPU, seconds
from .measure import forget_peak, hardware, markdown, peak_mib


def order(args: argparse.Namespace, folder: Path) -> dict:
    labels = np.random.default_rng(0).integers(args.images // 50, size=args.images, dtype=np.int32)
    order, before = data.Order(data.BatchSampler(labels, 512, 0, 4), len(labels), 512, 0), forget_peak()
    batches = order.batches(range(1, 2 * order.steps_per_epoch, order.steps_per_epoch))  # of two epochs
    took = min(seconds(lambda: next(batches)) for _ in range(2))
    return {"P x K order of images": args.images, "s": took, "MB": (peak_mib(CPU) - before) * 1.048576}


def saving(args: argparse.Namespace, folder: Path) -> dict:
    flags = f"--num_classes {args.classes} --feature_dim 512 --optimizer sgd"
    with redirect_stdout(None):
        trainer = train.Trainer(parse_options(flags.split()), parse_devices(args.gpus), Nodes())
    matrices = [branch.weight.detach().cpu().numpy() for branch in trainer.head.am_branches] * 2  # and the momentum

    def ours() -> None:
        files = TrainingState(trainer.modules, trainer.optimizers, trainer.options).own_files()
        write_checkpoint(folder / "run", {"step": 1}, files, Nodes())

    def plain() -> None:
        with open(folder / "run/plain", "wb") as file:
            file.writelines(matrix.data for matrix in matrices)
            file.flush()
            os.fsync(file.fileno())

    times: dict = {ours: [], plain: []}
    for way in [ours, plain] * 3:
        (folder / "run").mkdir()
        times[way].append(seconds(way))
        shutil.rmtree(folder / "run")
        os.sync()
    saved, written = (float(np.median(each)) for each in times.values())
    size = sum(matrix.nbytes for matrix in matrices) / 1e9
    return {"saving a head of GB": size, "s": saved, "a plain write and sync, s": written, "ratio": saved / written}


@register("one_layer")
def one_layer(feature_dim: int, image_size: tuple[int, int]) -> Backbone:
    """So that a CPU can embed a million images."""
    return Backbone(nn.Sequential(nn.Flatten(), nn.Linear(3 * image_size[0] * image_size[1], feature_dim)))


def embedding(args: argparse.Namespace, folder: Path) -> dict:
    (folder / "one").mkdir()
    for index in range(1000):
        Image.new("L", (4, 4), index % 256).save(folder / f"one/{index:04}.bmp")
    (folder / "all").mkdir()
    for index in range(args.embedded // 1000):
        (folder / f"all/{index:04}").symlink_to(folder / "one")
    with redirect_stdout(None):
        flags = f"--backbone one_layer --image_size 4 --feature_dim 512 --max_steps 1 --gpus cpu --out_dir {folder}/run"
        train.main(flags.split())
        before = forget_peak()
        embed.main(f"--checkpoint {folder}/run --data_path {folder}/all --out {folder}/out.npz --gpus cpu".split())
    result, peak = (folder / "out.npz").stat().st_size / 2**20, peak_mib(CPU) - before
    return {
        "embedding images": args.embedded,
        "result MiB": result,
        "growth of the peak, MiB": peak,
        "ratio": peak / result,
    }


PARTS = {"order": order, "saving": saving, "embedding": embedding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="what to measure")
    parser.add_argument("--gpus", help="as in train.py, for the head that is saved")
    parser.add_argument("--images", type=int, default=50_000_000, help="for the order; an identity has about 50")
    parser.add_argument("--classes", type=int, default=1_000_000, help="of the head, at 4 KiB each")
    parser.add_argument("--embedded", type=int, default=1_000_000, help="images for embed.py")
    parser.add_argument("--folder", help="on the disk to measure; None is the temporary folder")
    args = parser.parse_args()
    print(hardware([torch.device("cpu")]))
    for name in args.parts:
        with (
            tempfile.TemporaryDirectory(dir=args.folder) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            print(f"\n{markdown([pool.submit(PARTS[name], args, Path(folder)).result()])}", flush=True)


if __name__ == "__main__":
    main()
