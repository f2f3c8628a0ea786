"""What a run says of itself before it allocates its head."""

import sys

import torch

from data import describe_labels
from heads.nodes import even_ranges
from utils.config.head_memory import shard_bytes, size_text
from utils.config.options import Options
from utils.training.datasets import Datasets


def print_plan(options: Options, datasets: Datasets, devices: list[torch.device], processes: int) -> None:
    shards = (len(devices) if options.model_parallel else 1) * processes
    names = [f"{d} ({torch.cuda.get_device_name(d)})" if d.type == "cuda" else str(d) for d in devices]
    images, steps = len(datasets.train.images), datasets.sampler.steps_per_epoch
    spare = images % options.batch_size
    left_over = f"; each epoch leaves out {spare} images, chosen anew" if spare else ""
    validation = ", ".join(f"{name} ({len(each.images):,} images)" for name, each in datasets.validation.items())
    sizes = " + ".join(f"{len(classes):,}" for classes in even_ranges(datasets.num_classes, shards))
    kept, working = shard_bytes(options, datasets.num_classes, shards)
    paths = " and ".join(options.data_paths) or "built in"
    given = {name: getattr(options, name) for name in ("lr", "body_lr", "head_lr")}
    rates = ", ".join(f"{name} {rate}" for name, rate in given.items() if rate is not None)
    graphs = "; CUDA graphs" * (options.cuda_graphs and devices[0].type == "cuda")
    lines = {
        "devices": f"{', '.join(names)}; {options.precision}{graphs}",
        "data": f"{images:,} images of {len(datasets.train.class_names):,} classes, {paths}",
        "labels": describe_labels(datasets.train),
        "validation": validation or "none; --hold_out N validates on N of the identities",
        "epochs": f"{options.num_epochs}, of {steps:,} batches of {options.batch_size}{left_over}",
        "optimiser": f"{options.optimizer}, {rates} ({options.schedule}), weight decay {options.weight_decay}",
        "backbone": f"{options.backbone}, {options.image_size} pixels to {options.feature_dim} features",
        "head": f"{options.loss}; classes per shard: {sizes}",
        "memory": f"a shard takes {size_text(kept)} for weights and optimiser, and up to {size_text(working)} more",
    }
    print("\n".join(f"{title + ':':<12}{text}" for title, text in lines.items()), flush=True)
    for warning in datasets.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if (options.warmup_steps or options.warmup_epochs * steps) > options.num_epochs * steps:
        print("warning: the run ends before its warm-up does, so it never reaches --lr: shorten the warm-up")
    if late := [f"{epoch:g}" for epoch in options.lr_drops if epoch >= options.num_epochs]:
        print(f"warning: the run ends before the rate drops at epoch {' and '.join(late)}: set --lr_drops to suit it")
    if options.triplet and options.images_per_identity < 2:
        print("warning: --triplet needs two images of an identity in a batch: pass --images_per_identity 4")
