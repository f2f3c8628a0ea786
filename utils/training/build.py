"""From the options to the replicas, the head and their optimisers, with a clear error for what can't work."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from heads import HeadAdamW, HeadSGD, Margin, ShardedHead, make_margin
from models import Replicas, load_weights, read_weights
from utils.checkpoint.trained import read_trained
from utils.config.options import Options
from utils.errors import UserError, is_out_of_memory

from .optimizers import ReplicaOptimizer


def require_batch_fits(replicas: Replicas, options: Options, processes: int) -> None:
    most, devices = replicas.most_micro_batches(options.batch_size // processes), len(replicas.devices) * processes
    if options.resume and 1 <= most < options.micro_batches:
        print(f"note: on these devices the batch splits into at most {most} micro-batches")
        replicas.micro_batches = options.micro_batches = most
    if options.micro_batches > most:
        pieces = f" in {options.micro_batches} --micro_batches" * (options.micro_batches > 1)
        raise UserError(
            f"--batch_size {options.batch_size} is too small for {devices} replicas{pieces}: each needs an image, "
            f"and two for BatchNorm; raise it to {2 * devices * options.micro_batches}, or name fewer --gpus"
        )


def load_pretrained(replicas: Replicas, options: Options) -> None:
    """Also settles `options.pretrained`. A resumed run has its weights in its checkpoint."""
    first = replicas.backbones[0]
    source = options.pretrained = options.pretrained or ("imagenet" if first.imagenet else "none")
    if source != "none" and not options.resume:
        is_run = source != "imagenet" and os.path.isdir(source)
        weights = read_trained(Path(source))[1] if is_run else read_weights(source, first)
        load_weights(first, weights, f"--pretrained {source}")
        replicas.load_state_dict(replicas.state_dict())


def margin(options: Options) -> Margin:
    """Also settles `options.margin` and `options.scale`."""
    settings = {name: _number_or_text(value) for name, value in (arg.split("=", 1) for arg in options.loss_args)}
    try:
        loss = make_margin(options.loss, **{"margin": options.margin, "scale": options.scale, **settings})
    except (ValueError, TypeError) as error:
        raise UserError(f"--loss {options.loss}: {error}") from None
    for name in ("margin", "scale"):
        if isinstance(value := getattr(loss, name), float):  # not a learnt or a running one
            setattr(options, name, value)
    return loss


def backbone_optimizer(replicas: Replicas, options: Options) -> ReplicaOptimizer:
    def make(parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW if options.optimizer == "adamw" else torch.optim.SGD
        return optimizer(parameters, **_optimizer_settings(options), fused=True)

    return ReplicaOptimizer(replicas, make)


def head_optimizer(head: ShardedHead, options: Options) -> HeadSGD | HeadAdamW:
    optimizer = HeadAdamW if options.optimizer == "adamw" else HeadSGD
    momentum_dtype = torch.bfloat16 if options.momentum_dtype == "bf16" else None
    return optimizer(head, **_optimizer_settings(options), momentum_dtype=momentum_dtype)


def compile_step(replicas: Replicas, head: ShardedHead) -> None:
    # Each GPU, and each shape of batch or tile on it, is a compilation of its own, and the limit is 8.
    limits = torch.compiler.config if hasattr(torch.compiler.config, "recompile_limit") else torch._dynamo.config
    limits.recompile_limit = 8 * len(replicas.devices)  # type: ignore[attr-defined]
    head.compile()
    for backbone in replicas.backbones:  # not `body.compile()`: on torch 2.9 that does nothing to an nn.Sequential
        backbone.body.forward = torch.compile(lambda images, forward=backbone.body.forward: forward(images))


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns a refused argument, or a lack of memory while building, into one line."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{what}: {error}") from None
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        way_out = "free the GPUs, name more --gpus, or lower --workspace_mib or --feature_dim"
        raise UserError(f"{what} doesn't fit into a GPU's free memory: {way_out}") from None


def _optimizer_settings(options: Options) -> dict:
    common = {"lr": options.lr, "weight_decay": options.weight_decay}
    if options.optimizer == "adamw":
        return common | {"betas": (options.momentum, 0.999)}
    return common | {"momentum": options.momentum, "nesterov": options.nesterov and options.momentum > 0}


def _number_or_text(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.lower(), text)
