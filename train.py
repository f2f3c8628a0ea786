"""Train an embedding with the last layer sharded over GPUs: python train.py --gpus 0,1,2,3

One process drives every GPU. Each holds a replica of the backbone and one shard of the classes:

    models/replicas.py    the pinned replicas, and the sum of their gradients
    heads/head.py         `am_branches`, one shard on each GPU
    heads/links.py        `move`, the `.cuda(i)` that carries tensors between them
    heads/reduction.py    the hand-written reduction, from the shards' vectors to the loss

A step never reads a value from a GPU: one wait would stall them all. Keep `.item()` and `if tensor:`
out of it, and put what you want to see into `scalars`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.profiler import record_function

from heads import LossScale, ShardedHead
from heads.links import move
from models import Replicas, build_backbone
from utils.config.flags import parse_options
from utils.config.options import Options
from utils.distributed.cluster import Cluster, join_cluster
from utils.distributed.devices import autocast, default_gpus, parse_devices, prepare_devices
from utils.distributed.link_check import check_links
from utils.errors import run_script
from utils.reporting.plan import print_plan
from utils.training import build
from utils.training.datasets import open_datasets
from utils.training.head_memory import require_room_for_head
from utils.training.learner import Learner
from utils.training.nonfinite import RunningState, SkipGuard
from utils.training.out_of_memory import MemoryGuard
from utils.training.run import Run
from utils.training.schedule import lr_factor

Tags = dict[str, Tensor]  # by TensorBoard's tag


def train(options: Options, devices: list[torch.device], cluster: Cluster) -> None:
    # The data, and the plan
    datasets = open_datasets(options)
    cluster.require_agreement(options, datasets, len(devices))
    head_devices = devices if options.model_parallel else devices[:1]
    shards = len(head_devices) * cluster.count
    print_plan(options, datasets, devices, shards)
    check_links(devices)
    torch.manual_seed(options.seed)
    mixed_precision = autocast(devices, options.precision)

    # A replica of the backbone on each GPU
    with build.explained("the backbone"):
        replicas = Replicas(
            lambda: build_backbone(options.backbone, options.feature_dim, options.size),
            devices,
            move,
            cluster.nodes.all_reduce,
            freeze_bn=options.freeze_bn,
            micro_batches=options.micro_batches,
        )
        build.require_batch_fits(replicas, options, cluster.count)
        build.load_pretrained(replicas, options)
        backbone_optimizer = build.backbone_optimizer(replicas, options)

    # A shard of the classes on each GPU: head.am_branches[i]
    require_room_for_head(options, head_devices, shards)
    with build.explained("the head"), mixed_precision:
        head = ShardedHead(
            options.feature_dim,
            options.num_classes,
            head_devices,
            loss=build.margin(options),
            label_smoothing=options.label_smoothing,
            sample_rate=options.sample_rate,
            sub_centers=options.sub_centers,
            workspace_mib=options.workspace_mib,
            negative_filter=options.negative_filter,
            nodes=cluster.nodes,
        )
        head_optimizer = build.head_optimizer(head, options)
        head.reserve(options.batch_size, plain=options.plain_head)
    if options.compile:
        build.compile_step(replicas, head)

    loss_scale = LossScale(enabled=options.precision == "fp16").to(devices[0])
    learner = Learner(replicas, head, backbone_optimizer, head_optimizer, loss_scale)
    running_state = RunningState(learner)
    memory = MemoryGuard(learner, running_state, cluster, options.batch_size)
    skips = SkipGuard(learner, running_state, options.clip_grad_norm)
    whole_batch = memory.whole_batch  # joins the nodes' parts under torchrun, and otherwise does nothing

    def forward_and_backward(images: Tensor, labels: Tensor) -> tuple[Tags, Tags]:
        """It changes no weight, so it can run again if memory runs out. images: uint8 [B, H, W, 3]."""
        head_optimizer.zero_grad()
        with mixed_precision, record_function("backbone forward"):
            features = whole_batch(replicas(images))  # [B, D] on the first GPU
            labels = whole_batch(labels)  # [B]
        with mixed_precision, record_function("head forward"):
            out = head.plain(features, labels) if options.plain_head else head(features, labels)
        loss = out.loss
        scalars = {"train/accuracy": out.accuracy}
        # Your own terms go here: add them to `loss`, and to `scalars` to see them in TensorBoard.

        with record_function("head backward"):
            loss_scale(loss).backward()  # as far as the features
        with record_function("backbone backward"):
            replicas.backward()
        histograms = {
            "train/target_cos": out.target_cos,
            "train/hardest_negative": out.hardest_negative,
            "train/feature_norm": features.detach().norm(dim=1),
        }
        return {"train/loss": loss.detach(), **scalars}, histograms

    with Run(options, datasets, learner, skips, cluster) as run:
        for step, batch in run.batches():
            factor = lr_factor(options.schedule, step, options.warmup_steps, run.total_steps)
            lr, head_lr = factor * options.lr, factor * (options.lr if options.head_lr is None else options.head_lr)
            for group in backbone_optimizer.param_groups:
                group["lr"] = lr
            for group in head_optimizer.param_groups:
                group["lr"] = head_lr

            scalars, histograms = memory.retrying(forward_and_backward, batch.images, batch.labels)
            with record_function("sum gradients"):
                gradient = replicas.sum_gradients()
            with record_function("update"), skips.judging(scalars["train/loss"], gradient) as (found_inf, divisor):
                backbone_optimizer.step(grad_scale=divisor, found_inf=found_inf)
                head_optimizer.step(grad_scale=loss_scale.scale, found_inf=found_inf)

            if run.is_due(options.log_every):
                rates = {"train/lr": lr, "train/head_lr": head_lr}
                gradients = {"train/grad_norm": skips.grad_norm, "train/loss_scale": loss_scale.scale}
                run.log({**scalars, **rates, **gradients}, histograms, batch)
            if run.is_due(options.eval_every):
                run.validate()
            if run.is_due(options.save_every):
                run.save()


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    options.gpus = options.gpus or default_gpus()
    devices = parse_devices(options.gpus, cpu_stands_in=not options.data_path)
    prepare_devices(devices, options.precision)
    with join_cluster(devices) as cluster:  # under torchrun; otherwise this process is all there is
        train(options, devices, cluster)


if __name__ == "__main__":
    run_script(main)
