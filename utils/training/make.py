"""From the options to the replicas, the head and their optimisers, with a clear error for what can't work."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data import Columns
from heads import Branch, HeadAdamW, HeadSGD, Margin, ShardedHead, make_margin, margins_by_size
from heads.memory import use_spare_memory
from heads.optimizers import HeadAdam
from models import Backbone, Replicas
from utils.datasets import Datasets
from utils.errors import UserError, explained, first_sentence
from utils.messages import note
from utils.nodes import Nodes
from utils.options import DTYPES, Options, number_or_text

from .added import Modules, copies_of, heads_in, networks_in
from .groups import parameter_groups
from .optimizers import ScheduledOptimizer
from .plan import require_room_for_head, warn_of_few_images

MakeOptimizer = Callable[[Any], torch.optim.Optimizer]  # from a module


def replicas(
    factory: Callable[[], Backbone], columns: Columns, options: Options, devices: list[torch.device], nodes: Nodes
) -> Replicas:
    """`columns` are the training set's."""
    with explained("the backbone"):
        made = Replicas(factory, devices, nodes=nodes, batch_size=options.batch_size, freeze_bn=options.freeze_bn)
        # NCCL allocates outside PyTorch's allocator when it first meets a large message. It must do so now,
        # before the head fills the GPUs.
        made.sum_gradients(DTYPES[options.gradient_dtype])
    input_names = _input_names(made.backbones[0], columns)
    for backbone in made.backbones:
        backbone.input_names = input_names
    return made


def _input_names(backbone: Backbone, columns: Columns) -> dict[str, list[str] | None]:
    """The names behind each input's indices. Refuses a trained network, such as a teacher, whose names differ."""
    ours = {title: columns.names.get(title) for title in backbone.inputs}
    columns.require(ours)
    for title, theirs in backbone.input_names.items():
        names = ours.get(title)
        if names != (theirs and theirs[: len(names or ())]):
            cause = f"a replicated network was trained with other names in its input {title!r} than this set has"
            raise UserError(f"{cause}, or in another order: take one that was trained on this set")
    return ours | backbone.input_names


def check_data(datasets: Datasets, replicas: Replicas, options: Options) -> None:
    """Runs after `Trainer.build`, which may have added columns. A validation set must not fail only after an epoch."""
    if hasattr(datasets, "sampler"):  # it would be ignored
        raise UserError("a sampler that build() sets comes too late for the schedule: return it from build_sampler")
    images = len(datasets.train.labels)
    for title, values in datasets.train.columns.items():
        if len(values) != images:
            raise UserError(f"the column {title!r} has {len(values):,} values: give one for each of {images:,} images")
    if options.best_by and not datasets.validation:
        raise UserError(f"--best_by {options.best_by} needs a validation set: pass --val_path or --hold_out")
    for data in (datasets.train, *datasets.validation.values()):
        data.columns.check_inputs(replicas.input_names)


def apply_backbone_flags(replicas: Replicas, options: Options) -> None:
    """Applies the flags that change any backbone, after `Trainer.build`."""
    first = replicas.backbones[0]
    if options.mean or options.std:
        replicas.set_pixel_statistics(options.mean or first.mean, options.std or first.std)
    if options.grad_checkpointing:
        try:
            for backbone in replicas.backbones:
                backbone.pretrained_body().set_grad_checkpointing(True)  # type: ignore[operator]
        except (AttributeError, AssertionError, NotImplementedError):
            cause = f"--backbone {options.backbone} has none, unlike the face ViTs and most of timm's models"
            way_out = "pass --no_grad_checkpointing, and save memory with --micro_batches"
            raise UserError(f"--grad_checkpointing: {cause}; {way_out}") from None


def head(
    options: Options, datasets: Datasets, devices: list[torch.device], nodes: Nodes, branch_type: type[Branch]
) -> ShardedHead:
    devices, num_classes = devices if options.model_parallel else devices[:1], datasets.num_classes
    require_room_for_head(options, num_classes, devices, len(devices) * nodes.count)
    sizes = torch.from_numpy(np.bincount(datasets.train.labels, minlength=num_classes)).float()
    loss = margin(options, sizes)
    by_size = loss.margin
    with explained("the head"):
        made = ShardedHead(
            options.feature_dim,
            num_classes,
            devices,
            loss=loss,
            label_smoothing=options.label_smoothing,
            sample_rate=options.sample_rate,
            sub_centers=options.sub_centers,
            workspace_mib=options.own_workspace_mib,
            negative_filter=options.negative_filter,
            center_dtype=DTYPES[options.center_dtype],
            center_std=options.center_std,
            class_sizes=sizes,
            nodes=nodes,
            branch_type=branch_type,
        )
    if (
        options.margin_by_size
        and loss.uses_class_sizes
        and not torch.equal(by_size, torch.as_tensor(loss.margin).cpu())
    ):
        raise UserError(f"--margin_by_size: --loss {options.loss} sets margins of its own, so drop that flag")
    return made


def margin(options: Options, class_sizes: Tensor) -> Margin:
    settings = {name: number_or_text(value) for name, value in (arg.split("=", 1) for arg in options.loss_args)}
    size: float | Tensor | None = options.margin
    if options.margin_by_size:
        if rival := settings.keys() & {"margin", "m2"}:
            raise UserError(f"--loss_args {min(rival)} would replace the margins of --margin_by_size: drop one of them")
        size = margins_by_size(class_sizes, *options.margin_by_size)
        if size.min() == size.max():
            note(f"--margin_by_size gives every class the same margin, {size[0]:g}")
    try:
        return make_margin(options.loss, **{"margin": size, "scale": options.scale, **settings})
    except (ValueError, TypeError) as error:
        raise UserError(f"--loss {options.loss}: {error}") from None


def optimizer(groups: list[dict[str, Any]], options: Options) -> torch.optim.Optimizer:
    """Fused, so that the GPU can skip a step without asking the host."""
    kinds: dict[str, Any] = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    return kinds[options.optimizer](groups, **_optimizer_settings(options), fused=True)


def head_optimizer(head: ShardedHead, lr: float, options: Options) -> torch.optim.Optimizer:
    kinds: dict[str, Any] = {"sgd": HeadSGD, "adam": HeadAdam, "adamw": HeadAdamW}
    momentum_dtype = DTYPES[options.momentum_dtype]
    made = kinds[options.optimizer](head, lr, **_optimizer_settings(options), momentum_dtype=momentum_dtype)
    made.param_groups.clear()
    for group in parameter_groups(head, lr, options):
        made.add_param_group(group)
    return made


def optimizer_for(
    module: nn.Module | Replicas,
    lr: float | None,
    given: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None,
    default: Callable[[nn.Module, float], torch.optim.Optimizer],
    options: Options,
) -> MakeOptimizer:
    """What `Trainer.add`'s arguments `lr` and `optimizer` amount to."""
    if isinstance(module, ShardedHead):
        if given:
            raise UserError("a ShardedHead is updated tile by tile, by the run's --optimizer: leave out optimizer=")
        rate = next(rate for rate in (lr, options.head_lr, options.lr) if rate is not None)
        return lambda head: head_optimizer(head, rate, options)
    if given is None:
        return lambda copy: default(copy, options.lr if lr is None else lr)

    def make(copy: nn.Module) -> torch.optim.Optimizer:
        made = given(list(copy.parameters()))
        for group in made.param_groups:
            if lr is not None and group["lr"] == made.defaults["lr"]:  # a group with a rate of its own keeps it
                group["lr"] = lr
        return made

    return make


def optimizers(modules: Modules, makers: Mapping[str, MakeOptimizer]) -> list[ScheduledOptimizer]:
    """One for each copy of each module that has parameters."""
    made = []
    for name, module in modules.items():
        with explained(f'"{name}"'):
            copies = [copy for copy in copies_of(module) if list(copy.parameters())]
            made += [ScheduledOptimizer(name, copy, makers[name](copy)) for copy in copies]
    if waiting := sorted({type(each.optimizer).__name__ for each in made if not each.skips_on_device}):
        note(
            f"{' and '.join(waiting)} can't skip a step on the GPU, so the host waits in each "
            "step; SGD, Adam and AdamW with fused=True avoid that"
        )
    return made


def compile_and_reserve(modules: Modules, options: Options) -> None:
    """Sets the micro-batches, turns compiling on, and gives the heads their memory. Call it under autocast."""
    networks, heads = networks_in(modules), heads_in(modules)
    _set_micro_batches(networks, options, networks[0].nodes.count)
    if (options.compile or options.compile_head) and _can_compile(networks[0].devices[0], "--compile" in options.flags):
        if options.compile:
            note("the first step compiles the backbone for each GPU, which can take minutes; --no_compile skips that")
            for network in networks:
                network.compile(options.cuda_graphs)
        if options.compile_head:
            for head in heads:
                head.compile()
    if options.workspace_mib is None:
        use_spare_memory([branch for head in heads for branch in head.am_branches])
    for head in heads:
        if options.plain_head and head.sample_rate == 1:
            head.tiled = False
        with explained("the head"):
            head.reserve(options.batch_size)


def _can_compile(device: torch.device, required: bool) -> bool:
    """Tries it, since it takes Triton, a GPU that it supports, a C or C++ compiler and Python's headers."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=device))
    except Exception as error:
        cause, way_out = f"torch.compile fails here ({first_sentence(error)})", "install gcc, g++ and Python's headers"
        if required:
            raise UserError(f"--compile: {cause}: {way_out}, or drop the flag") from None
        note(f"{cause}, so the run is eager, and slower: {way_out}, or pass --no_compile --no_compile_head")
        return False
    return True


def _set_micro_batches(all_replicas: list[Replicas], options: Options, processes: int) -> None:
    most = min(each.most_micro_batches(options.batch_size // processes) for each in all_replicas)
    pieces, devices = options.micro_batches, len(all_replicas[0].devices) * processes
    if options.resume and 1 <= most < pieces:
        note(f"on these devices the batch splits into at most {most} micro-batches")
        pieces = most
    if pieces > most:
        in_pieces = f" in {pieces} --micro_batches" if pieces > 1 else ""
        raise UserError(
            f"--batch_size {options.batch_size} is too small for {devices} replicas{in_pieces}: each needs an image, "
            f"and two for BatchNorm; raise it to {2 * devices * pieces}, or name fewer --gpus"
        )
    for each in all_replicas:
        each.micro_batches = pieces
    warn_of_few_images(all_replicas[0], options)


def _optimizer_settings(options: Options) -> dict[str, Any]:
    if options.optimizer == "sgd":
        return {"momentum": options.momentum, "nesterov": options.nesterov and options.momentum > 0}
    return {"betas": (options.momentum, 0.999)}
