"""A whole training step, backbone included, beside the two usual ways to use several GPUs from one process."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Batch
from heads.links import move
from models import Backbone, build_backbone
from train import Trainer
from utils.config.flags import parse_options
from utils.distributed.cluster import Cluster
from utils.distributed.devices import autocast, parse_devices, prepare_devices

from .contenders import margin_cross_entropy, sgd
from .measure import Step, hardware, markdown, measure, peak_mib

FEATURE_DIM = 512


def backbone(args: argparse.Namespace) -> Backbone:
    return build_backbone(args.backbone, FEATURE_DIM, (args.image_size, args.image_size))


def batch(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    images = torch.randint(256, (args.batch_size, args.image_size, args.image_size, 3), dtype=torch.uint8)
    return images.pin_memory(), torch.randint(args.classes, (args.batch_size,)).pin_memory()


def shardhead(args: argparse.Namespace, devices: list[torch.device]) -> Step:
    """train.py's own step."""
    flags = f"--backbone {args.backbone} --image_size {args.image_size} --feature_dim {FEATURE_DIM} --loss cosface"
    flags += (
        f" --num_classes {args.classes} --batch_size {args.batch_size} --precision {args.precision} --optimizer sgd"
    )
    with redirect_stdout(None):
        trainer = Trainer(parse_options(flags.split()), devices, Cluster())
    images, labels = batch(args)

    def step() -> None:
        trainer.step += 1
        trainer.train_step(Batch(images, labels, labels, labels, 0))

    return step


class CosineLayer(nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), F.normalize(self.weight))


def data_parallel(args: argparse.Namespace, devices: list[torch.device]) -> Step:
    """The dense head is replicated along with the backbone."""
    body, dense = backbone(args), CosineLayer(FEATURE_DIM, args.classes, bias=False)
    model = nn.DataParallel(nn.Sequential(body, dense).to(devices[0]), devices)
    return usual_step(args, devices, body, model, list(model.parameters()))


def joined_logits(args: argparse.Namespace, devices: list[torch.device]) -> Step:
    """The head is sharded, but its logits are joined on the first GPU for an ordinary cross-entropy."""
    body = backbone(args).to(devices[0])
    model = nn.DataParallel(body, devices)
    shards = [CosineLayer(FEATURE_DIM, args.classes // len(devices), bias=False, device=d) for d in devices]

    def cosines(images: Tensor) -> Tensor:
        features = model(images)
        parts = [shard(copy) for shard, copy in zip(shards, [features.to(d) for d in devices], strict=True)]
        return torch.cat([part.to(devices[0]) for part in parts], 1)

    return usual_step(args, devices, body, cosines, [*body.parameters(), *(shard.weight for shard in shards)])


def usual_step(
    args: argparse.Namespace, devices: list[torch.device], body: Backbone, cosines: Callable, parameters: list
) -> Step:
    optimizer, (images, labels) = sgd(*parameters), batch(args)

    def step() -> None:
        optimizer.zero_grad()
        with autocast(devices, args.precision):
            cos = cosines(body.normalize(move(images, devices[0])))
            loss = margin_cross_entropy(cos, move(labels, devices[0]) % cos.shape[1])
        loss.backward()
        optimizer.step()

    return step


WAYS = {"shardhead": shardhead, "DataParallel, dense head": data_parallel, "shards, logits joined": joined_logits}


def measure_alone(name: str, args: argparse.Namespace, devices: list[torch.device]) -> dict:
    prepare_devices(devices, args.precision)
    try:
        return measure(WAYS[name](args, devices), devices, repeats=5) | {"peak MiB": peak_mib(devices)}
    except torch.OutOfMemoryError:
        return {"note": "does not fit"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--gpus", help="as in train.py; real or virtual ones")
    parser.add_argument("--classes", type=int, default=100_000, help="C")
    parser.add_argument("--batch_size", type=int, default=128, help="B, over all GPUs")
    parser.add_argument("--backbone", default="resnet18", help="as in train.py")
    parser.add_argument("--image_size", type=int, default=112, help="a side")
    # Not bf16: DataParallel's threads would fall back to fp16 all the same.
    parser.add_argument("--precision", choices=("fp32", "fp16"), default="fp16", help="autocast's dtype")
    parser.add_argument("--ours_only", action="store_true", help="leave out the other two")
    args = parser.parse_args()
    devices, rows = parse_devices(args.gpus), []
    if devices[0].type != "cuda":
        parser.error("this needs GPUs: without any, run it under tests/vgpu/vgpu")
    for name in ["shardhead"] if args.ours_only else WAYS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append({"step": name} | pool.submit(measure_alone, name, args, devices).result())
    print(f"{args.backbone}, B {args.batch_size}, {args.classes:,} classes, {hardware(devices)}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
