"""What a run says of itself, and what its head will take on each device, before any of that is allocated."""

import math
from collections import Counter
from dataclasses import replace

import torch

from data import Order, describe_labels
from heads.links import even_ranges
from heads.memory import device_bytes
from models.outputs import batch_norms_of_neck
from models.replicas import BATCH_NORMS, Replicas
from utils.datasets import Datasets
from utils.errors import UserError
from utils.messages import note, warn
from utils.options import Options

FEWEST_IMAGES = 8


def print_plan(options: Options, datasets: Datasets, order: Order, devices: list[torch.device], processes: int) -> None:
    shards = (len(devices) if options.model_parallel else 1) * processes
    names = [f"{d} ({torch.cuda.get_device_name(d)})" if d.type == "cuda" else str(d) for d in devices]
    images, steps = len(datasets.train.images), order.steps_per_epoch
    spare = images % options.batch_size
    left_over = f"; each epoch leaves out {spare} images, chosen anew" if spare else ""
    if not order.default_sampler:
        left_over = f", from {type(order.sampler).__name__}"
    by_size = ", with margins from {:g} to {:g}".format(*options.margin_by_size) if options.margin_by_size else ""
    validation = ", ".join(f"{name} ({len(each.images):,} images)" for name, each in datasets.validation.items())
    sizes = " + ".join(f"{len(classes):,}" for classes in even_ranges(datasets.num_classes, shards))
    kept, working = shard_bytes(options, datasets.num_classes, shards)
    paths = " and ".join(options.data_paths) or "built in"
    given = {name: getattr(options, name) for name in ("lr", "body_lr", "head_lr")}
    given |= {name: getattr(options, name) for name in ("layer_decay", "bias_lr_scale") if getattr(options, name) != 1}
    rates = ", ".join(f"{name} {rate}" for name, rate in given.items() if rate is not None)
    settings = (f"{key}={value}" for key, value in options.backbone_settings.items() if key != "hub_config")
    backbone = " ".join([options.backbone, *settings])
    more = f"up to {size_text(working)} more"
    if options.workspace_mib is None and working >= options.own_workspace_mib * 2**20:
        more += "; if it leaves half of its device free, it may take an eighth of that device to save time"
    lines = {
        "devices": f"{', '.join(names)}; {options.precision}",
        "data": f"{images:,} images of {len(datasets.train.class_names):,} classes, {paths}",
        "labels": describe_labels(datasets.train),
        "columns": datasets.train.columns.summary(),
        "validation": validation or "none; --hold_out N validates on N of the identities",
        "epochs": f"{options.num_epochs}, of {steps:,} batches of {options.batch_size}{left_over}",
        "optimiser": f"{options.optimizer}, {rates} ({options.schedule}), weight decay {options.weight_decay}",
        "backbone": f"{backbone}, {options.image_size} pixels to {options.feature_dim} features",
        "head": f"{options.loss}{by_size}; classes per shard: {sizes}",
        "memory": f"a shard takes {size_text(kept)} for weights and optimiser, and {more}",
    }
    print("\n".join(f"{title + ':':<12}{text}" for title, text in lines.items() if text), flush=True)
    for warning in datasets.warnings:
        warn(warning)
    if (options.warmup_steps or options.warmup_epochs * steps) > options.num_epochs * steps:
        warn("the run ends before its warm-up does, so it never reaches --lr: shorten the warm-up")
    if late := [f"{epoch:g}" for epoch in options.lr_drops if epoch >= options.num_epochs]:
        warn(f"the run ends before the rate drops at epoch {' and '.join(late)}: set --lr_drops to suit it")
    if options.images_per_identity and not order.default_sampler:
        note("build_sampler makes the batches, so --images_per_identity counts only if that sampler reads it")
    if options.triplet and options.images_per_identity < 2 and order.default_sampler:
        warn("--triplet needs two images of an identity in a batch: pass --images_per_identity 4")


def warn_of_few_images(replicas: Replicas, options: Options) -> None:
    """BatchNorm loses accuracy on fewer than FEWEST_IMAGES at a time. docs/recipes.md has the measurements."""
    first, replica_count = replicas.backbones[0], len(replicas.devices) * replicas.nodes.count
    pieces = replica_count * replicas.micro_batches
    layers = {layer for layer in first.modules() if isinstance(layer, BATCH_NORMS)} - {*batch_norms_of_neck(first)[-1:]}
    if pieces > 1 and replicas.batch_size < FEWEST_IMAGES * pieces and any(layer.training for layer in layers):
        k = options.images_per_identity or 1
        enough = math.ceil(FEWEST_IMAGES * pieces / k) * k
        warn(
            f"the body's BatchNorm sees only {replicas.batch_size // pieces} images at a time, and fewer than "
            f"{FEWEST_IMAGES} cost accuracy: raise --batch_size to {enough}, use fewer --gpus or "
            "--micro_batches, or pass --freeze_bn with pretrained weights"
        )


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def shard_bytes(options: Options, num_classes: int, shards: int) -> tuple[int, int]:
    """The largest shard's weights with their optimiser state, and at most how much it works in."""
    rows = math.ceil(num_classes / shards) * options.sub_centers
    momentum = 2 if options.momentum_dtype == "bf16" else 4
    state = momentum + 4  # Adam's two moments
    if options.optimizer == "sgd":
        state = momentum if options.momentum > 0 else 0
    budget = int(options.own_workspace_mib * 2**20)
    workspace = min(budget, rows * 4 * (13 * options.batch_size + 7 * options.feature_dim))
    plain_path = rows * 4 * (6 * options.batch_size + 3 * options.feature_dim) if options.plain_head else 0
    return rows * options.feature_dim * ((2 if options.center_dtype == "bf16" else 4) + state), workspace + plain_path


def free_bytes(device: torch.device) -> int:
    return device_bytes(device) - (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)


def require_room_for_head(options: Options, num_classes: int, devices: list[torch.device], shards: int) -> None:
    """`devices` hold this process's shards, of `shards` in all. The error lists what would fit."""
    for device, sharing in Counter(devices).items():
        room = free_bytes(device) // sharing
        needed = sum(shard_bytes(options, num_classes, shards))
        if needed > room:
            ways = ", or ".join(_what_would_fit(options, num_classes, shards, room, device)) or "fewer classes"
            shortage = f"{size_text(needed)} a shard on {device}, which has room for {size_text(room)}"
            raise UserError(f"the head of {num_classes:,} classes needs {shortage}; it would fit with {ways}")


def _what_would_fit(options: Options, num_classes: int, shards: int, room: int, device: torch.device) -> list[str]:
    def fits(shards: int, **changes: object) -> bool:
        return sum(shard_bytes(replace(options, **changes), num_classes, shards)) <= room  # type: ignore[arg-type]

    ways = []
    if device.type == "cuda":
        for count in range(shards + 1, 4097):
            if fits(count):
                ways.append(f"{count} GPUs" if options.model_parallel else f"{count} GPUs and --model_parallel")
                break
    if fits(shards, momentum_dtype="bf16"):
        ways.append("--momentum_dtype bf16")
    if fits(shards, center_dtype="bf16"):
        ways.append("--center_dtype bf16")
    if not any("bf16" in way for way in ways) and fits(shards, center_dtype="bf16", momentum_dtype="bf16"):
        ways.append("--center_dtype bf16 --momentum_dtype bf16")
    if fits(shards, plain_head=False):
        ways.append("--no_plain_head")
    if fits(shards, workspace_mib=32):
        ways.append("--workspace_mib 32")
    for smaller in range((options.feature_dim - 1) // 8 * 8, 0, -8):
        if fits(shards, feature_dim=smaller):
            ways.append(f"--feature_dim {smaller}")
            break
    return ways
