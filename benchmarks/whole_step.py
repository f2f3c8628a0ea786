"""A whole training step with the settings of --recipe face, beside other ways to take it."""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from data import Batch, Columns
from heads.links import move
from models import Backbone, build_backbone
from train import Trainer
from utils.devices import autocast, parse_devices, prepare_devices
from utils.nodes import Nodes
from utils.options import DTYPES
from utils.training.flags import parse_options

from .arcface_torch import one_process
from .contenders import margin_cross_entropy, sgd
from .measure import VIRTUAL, Step, hardware, host_ms, markdown, measure, peak_mib

FEATURE_DIM = 512


def backbone(args: argparse.Namespace) -> Backbone:
    return build_backbone(args.backbone, FEATURE_DIM, (args.image_size, args.image_size))


def batch(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    images = torch.randint(256, (args.batch_size, args.image_size, args.image_size, 3), dtype=torch.uint8)
    labels = torch.randint(args.classes, (args.batch_size,))
    return (images.pin_memory(), labels.pin_memory()) if torch.cuda.is_available() else (images, labels)


def shardhead(args: argparse.Namespace, devices: list[torch.device], more: str = "") -> Step:
    """train.py's own step."""
    flags = f"--recipe face --backbone {args.backbone} --image_size {args.image_size} --feature_dim {FEATURE_DIM}"
    flags += f" --num_classes {args.classes} --batch_size {args.batch_size} --precision {args.precision}"
    flags += f" --loss {args.loss} {more}"
    with redirect_stdout(None):
        trainer = Trainer(parse_options(flags.split()), devices, Nodes())
    images, labels = batch(args)

    def step() -> None:
        trainer.step += 1
        trainer.train_step(Batch(images, labels, labels, Columns(), 0))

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
        with autocast(devices, args.precision.replace("bf16", "fp16")):  # as DataParallel's threads would
            cos = cosines(body.normalize(move(images, devices[0])))
            loss = margin_cross_entropy(cos, move(labels, devices[0]) % cos.shape[1])
        loss.backward()
        optimizer.step()

    return step


def arcface_torch(args: argparse.Namespace, devices: list[torch.device]) -> Step:
    device, dtype = devices[dist.get_rank()], DTYPES[args.precision]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return one_process(backbone(args), *batch(args), args.classes, len(devices), device, dtype)


STEPS: dict[str, Callable[[argparse.Namespace, list[torch.device]], Step]] = {
    "shardhead": partial(shardhead, more="--compile"),
    "shardhead-eager": partial(shardhead, more="--no_compile --no_compile_head"),
    "arcface-torch": arcface_torch,
    "data-parallel": data_parallel,
    "logits-joined": joined_logits,
}
NEED_GPUS = "data-parallel", "logits-joined"


def measure_alone(name: str, args: argparse.Namespace, devices: list[torch.device], group: dict[str, Any]) -> dict:
    prepare_devices(devices, args.precision)
    used = devices
    on_gpus = devices[0].type == "cuda"
    if name == "arcface-torch":
        dist.init_process_group("nccl" if on_gpus and not VIRTUAL else "gloo", **group)
        used = [devices[group["rank"]]]
    try:
        step, start = STEPS[name](args, devices), time.perf_counter()
        step()  # it compiles and tunes, and the next one records the graphs
        first_step = time.perf_counter() - start
        for gpu in used if on_gpus else ():
            torch.cuda.reset_peak_memory_stats(gpu)
        result = measure(step, used, repeats=5) | {"first step s": first_step}
        result["peak MiB"] = max(map(torch.cuda.max_memory_reserved, used)) / 2**20 if on_gpus else peak_mib(used)
        if on_gpus and name.startswith("shardhead"):
            result |= host_ms(step, used, result.get("launch ms", 0))
        return result
    except torch.OutOfMemoryError:
        return {"note": "does not fit"}
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def measure_in_processes(name: str, args: argparse.Namespace, devices: list[torch.device]) -> dict:
    """Where NCCL can't join a process for each GPU, one of them is counted by itself."""
    can_join = not VIRTUAL and len(set(devices)) == len(devices)
    count = len(devices) if name == "arcface-torch" and can_join else 1
    with TemporaryDirectory() as folder, ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        groups = [{"init_method": f"file://{folder}/store", "rank": rank, "world_size": count} for rank in range(count)]
        jobs = [pool.submit(measure_alone, name, args, devices, group) for group in groups]
        result = [job.result() for job in jobs][0]  # noqa: RUF015  (every process's error must show)
    is_alone = name == "arcface-torch" and count < len(devices)
    return result | ({"note": f"one of {len(devices)} processes, without their exchanges"} if is_alone else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--gpus", help="as in train.py: real ones, virtual ones or cpu")
    parser.add_argument("--steps", nargs="+", choices=STEPS, help="contenders; None is all that these devices can run")
    parser.add_argument("--classes", type=int, default=93_431, help="C")
    parser.add_argument("--batch_size", type=int, default=128, help="B, over all GPUs")
    parser.add_argument("--backbone", default="iresnet50", help="as in train.py")
    parser.add_argument("--image_size", type=int, default=112, help="a side")
    parser.add_argument("--loss", default="arcface", help="for our step alone")
    parser.add_argument("--precision", choices=DTYPES, default="fp16", help="DataParallel gets fp16 in place of bf16")
    parser.add_argument(
        "--ours_only", action="store_const", dest="steps", const=["shardhead"], help="--steps shardhead"
    )
    args = parser.parse_args()
    devices, rows = parse_devices(args.gpus), list[dict]()
    names = [name for name in STEPS if devices[0].type == "cuda" or name not in NEED_GPUS]
    if not set(args.steps or ()) <= set(names):
        parser.error(f"--steps {' and '.join(NEED_GPUS)} need GPUs: without any, run this under tests/vgpu/vgpu")
    for name in args.steps or names:
        rows.append({"step": name} | measure_in_processes(name, args, devices))
        print(rows[-1], flush=True)
    if rival := next((row.get("ms") for row in rows if row["step"] == "arcface-torch"), None):
        rows = [row | {"speed over arcface-torch": rival / row["ms"]} if "ms" in row else row for row in rows]
    print(f"\n{args.backbone}, B {args.batch_size}, {args.classes:,} classes, {args.precision}, {hardware(devices)}")
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
