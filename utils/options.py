"""Every option of train.py, once: its flag, help, default, limits and entry in run.json. And every script's parser."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from heads import MARGINS, Margin
from heads.tiled.tiles import WORKSPACE_MIB
from utils.errors import UserError
from utils.messages import note

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SCHEDULES: dict[str, Callable[[float], float]] = {  # of the progress after the warm-up, from 0 to 1
    "constant": lambda progress: 1.0,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "multistep": lambda progress: 1.0,  # and --lr_drops, which count from the start of the run
    "poly": lambda progress: (1 - progress) ** 2,
    "step": lambda progress: 0.1 ** ((progress >= 1 / 3) + (progress >= 7 / 12)),
}


class Limit(NamedTuple):
    wording: str
    holds: Callable[[Any], bool]

    def require(self, flag: str, value: object) -> None:
        """None is a flag that was not given."""
        if value is not None and not self.holds(value):
            raise UserError(f"--{flag} {value}: it must be {self.wording}")


POSITIVE = Limit("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Limit("0 or more", lambda value: 0 <= value < math.inf)
SHARE = Limit("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_ONE = Limit("0 or more, and below 1", lambda value: 0 <= value < 1)
UP_TO_ONE = Limit("above 0, and at most 1", lambda value: 0 < value <= 1)
COSINE = Limit("a cosine, from -1 to 1", lambda value: -1 <= value <= 1)
SEED = Limit("from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32)
SIZE = Limit(
    "a side, such as 112, or height x width, such as 384x192",
    lambda text: text.count("x") <= 1 and all(side.isdecimal() and int(side) > 0 for side in text.split("x")),
)
EPOCHS = Limit("epochs above 0", lambda epochs: all(0 < epoch < math.inf for epoch in epochs))
LOW_AND_HIGH = Limit(
    "two numbers of 0 or more, the lower one first",
    lambda ends: not ends or (len(ends) == 2 and 0 <= ends[0] <= ends[1] < math.inf),
)
SETTINGS = Limit("of the form name=value", lambda texts: all("=" in text[1:] for text in texts))


def flag(group: str, default: Any, help: str, limit: Limit | None = None, choices: Sequence[str] | Any = None) -> Any:
    metadata = {"group": group, "default": default, "help": help, "limit": limit, "choices": choices}
    return field(default_factory=lambda: list(default) if isinstance(default, list) else default, metadata=metadata)


WORKERS_HELP = "loader processes (default: 8, or 4 for each GPU if that is more); never more than the cores"
SHARED_NAMES_HELP = "whether equal names or numbers in different sets are one individual"
OVERLAP_HELP = "score a validation set although its queries are images that the weights were trained on"
BACKBONE_HELP = (
    "tiny, resnetN[_bnneck|_gem|_ibn], iresnetN, mobilefacenet, face_vit_[t|s|b|l], adaface_irN or timm:NAME"
)
GROUPS = ("devices", "data", "the run", "backbone", "head and loss", "optimisation", "augmentation", "this trainer")
DEVICES, DATA, RUN, BACKBONE, HEAD, TRAINING, AUGMENT, OWN = GROUPS  # as in --help


@dataclass(frozen=True)
class Options:
    """The defaults are those of bindog/pytorch-model-parallel. A recipe overrides them, and flags override it.

    They are frozen once parsed. What a run learns later is the trainer's, such as `head.num_classes`.
    A trainer adds flags of its own in a subclass, as plain fields with defaults.
    """

    recipe: str | None = flag(RUN, None, "a set of defaults, such as face, reid or finetune; or a FILE.toml")
    out_dir: str | None = flag(RUN, None, "folder for events, metrics and checkpoints (default: runs/DATE-TIME)")
    resume: str | None = flag(RUN, None, "a run to continue; or auto, which continues --out_dir if it can")
    max_steps: int | None = flag(RUN, None, "validate, save and stop after this step (default: none)", NOT_NEGATIVE)
    log_every: int = flag(RUN, 20, "steps between logs, each of which waits for the GPUs", POSITIVE)
    eval_every: int = flag(RUN, 0, "steps between validations; 0 means each epoch", NOT_NEGATIVE)
    save_every: int = flag(RUN, 0, "steps between checkpoints; 0 means each epoch", NOT_NEGATIVE)
    keep_checkpoints: int = flag(RUN, 3, "how many of the latest checkpoints to keep, beside the best", POSITIVE)
    best_by: str | None = flag(
        RUN, None, "the score whose highest makes the best checkpoint (default: map or accuracy)"
    )
    seed: int = flag(RUN, 0, "seed of the weights, the order and the augmentation", SEED)
    profile: bool = flag(RUN, False, "write a trace of three steps to trace.json")

    data_path: str | list[str] | None = flag(
        DATA, None, "image folders, RecordIO, a re-ID root, a table or a .toml; or several sets (default: built in)"
    )
    val_path: list[str] = flag(DATA, [], "validation sets: any of those, a .bin or a list of pairs; may be repeated")
    hold_out: int = flag(DATA, 0, "take this many identities out of training, and validate on them", NOT_NEGATIVE)
    shared_names: str | None = flag(DATA, None, SHARED_NAMES_HELP, choices=("same", "apart"))
    allow_overlap: bool = flag(DATA, False, OVERLAP_HELP)
    min_images: int = flag(DATA, 0, "drop the classes that have fewer images", NOT_NEGATIVE)
    class_depth: int = flag(DATA, 1, "how many levels of folders name a class", POSITIVE)
    num_classes: int = flag(DATA, 0, "at least this many classes; the extra ones are only negatives", NOT_NEGATIVE)
    images_per_identity: int = flag(DATA, 0, "K, for batches of P identities by K images; 0 shuffles", NOT_NEGATIVE)
    max_damaged: float = flag(DATA, 0.05, "share of the training images that may be unreadable", SHARE)
    rebuild_index: bool = flag(DATA, False, "scan the data anew, and replace its cached index")
    num_workers: int | None = flag(DATA, None, WORKERS_HELP, NOT_NEGATIVE)
    worker_start: str | None = flag(
        DATA,
        None,
        "how loader processes start, if not in Python's default way",
        choices=("fork", "spawn", "forkserver"),
    )

    image_size: str = flag(AUGMENT, "384x192", "size of the input: a side, or height x width", SIZE)
    flip: float = flag(AUGMENT, 0.5, "chance of mirroring; above 0, validation mirrors too", SHARE)
    pad: int = flag(AUGMENT, 0, "pad by this many black pixels, then crop at random", NOT_NEGATIVE)
    color_jitter: float = flag(AUGMENT, 0.0, "largest change of brightness, contrast and saturation", SHARE)
    jitter_chance: float = flag(AUGMENT, 1.0, "chance of applying --color_jitter", SHARE)
    auto_augment: float = flag(AUGMENT, 0.0, "chance of torchvision's AutoAugment, with its ImageNet policy", SHARE)
    blackout: float = flag(AUGMENT, 0.0, "chance of blacking out all but a box of 20 to 100 percent of the area", SHARE)
    low_resolution: float = flag(AUGMENT, 0.0, "chance of shrinking by 0.2 to 1, and enlarging again", SHARE)
    erase: float = flag(AUGMENT, 0.0, "chance of covering a rectangle with noise", SHARE)
    affine: float = flag(AUGMENT, 0.0, "strength of warps; 1 turns by up to 15 degrees", NOT_NEGATIVE)
    flipped_classes: bool = flag(AUGMENT, False, "flipped copies of each class are three more classes, as for letters")

    backbone: str = flag(BACKBONE, "resnet50", BACKBONE_HELP)
    backbone_args: list[str] = flag(
        BACKBONE,
        [],
        "its settings, such as drop_path_rate=0.1; they add to a recipe's, and NAME=none drops one",
        SETTINGS,
    )
    pretrained: str | None = flag(
        BACKBONE, None, "imagenet, none, a run, FILE or FILE:PART (default: imagenet where it exists)"
    )
    keep_centers: bool = flag(BACKBONE, False, "with --pretrained RUN, keep the centre of each class that it knows")
    feature_dim: int = flag(BACKBONE, 256, "size of the embedding", POSITIVE)
    mean: list[float] = flag(BACKBONE, [], "mean of pixels from 0 to 1 (default: the backbone's or the run's)")
    std: list[float] = flag(BACKBONE, [], "their standard deviation (default: likewise)")
    grad_checkpointing: bool = flag(BACKBONE, False, "save memory by computing each block again in the backward pass")
    freeze_bn: bool = flag(BACKBONE, False, "BatchNorm uses its running statistics, and leaves them alone")
    ema: float = flag(BACKBONE, 0.0, "decay of a moving average of the weights, for validation and export", BELOW_ONE)

    loss: str = flag(HEAD, "softmax", "the classification loss", choices=MARGINS)
    margin: float | None = flag(
        HEAD, None, "size of the loss's margin (default: the loss's)", Limit("finite", math.isfinite)
    )
    margin_by_size: list[float] = flag(
        HEAD, [], "a margin for each class, from LOW for the largest to HIGH for the smallest", LOW_AND_HIGH
    )
    scale: float | None = flag(HEAD, None, "scale of the logits (default: the loss's)", POSITIVE)
    loss_args: list[str] = flag(HEAD, [], "the loss's other settings, as name=value", SETTINGS)
    label_smoothing: float = flag(HEAD, 0.0, "share of the target spread over all classes", BELOW_ONE)
    sub_centers: int = flag(HEAD, 1, "centres for each class, of which the nearest counts", POSITIVE)
    sample_rate: float = flag(HEAD, 1.0, "share of the classes that a step samples (Partial FC)", UP_TO_ONE)
    negative_filter: float | None = flag(
        HEAD, None, "count negatives above this cosine as 0 (default: none)", UP_TO_ONE
    )
    workspace_mib: float | None = flag(
        HEAD,
        None,
        f"limit on each shard's scratch memory (default: {WORKSPACE_MIB}, plus up to an eighth of its device)",
        POSITIVE,
    )
    center_dtype: str = flag(HEAD, "fp32", "type in which the centres are stored", choices=("fp32", "bf16"))
    center_std: float = flag(HEAD, 0.01, "standard deviation of the centres at the start", POSITIVE)
    plain_head: bool = flag(HEAD, False, "build all the logits at once, and not tile by tile")
    triplet: float = flag(
        HEAD, 0.0, "weight of a batch-hard triplet loss on the features before the neck", NOT_NEGATIVE
    )
    triplet_margin: float = flag(HEAD, 0.3, "margin of the triplet loss; 0 is the soft margin", NOT_NEGATIVE)

    batch_size: int = flag(TRAINING, 32, "images in a step, over all GPUs together", POSITIVE)
    micro_batches: int = flag(TRAINING, 1, "run the backbone in this many pieces; rises if memory runs out", POSITIVE)
    num_epochs: int = flag(TRAINING, 15, "length of the run and of its schedule", POSITIVE)
    optimizer: str = flag(
        TRAINING, "sgd", "for backbone and head; adam decays by an L2 term", choices=("sgd", "adam", "adamw")
    )
    lr: float = flag(TRAINING, 0.05, "peak learning rate", NOT_NEGATIVE)
    head_lr: float | None = flag(TRAINING, None, "peak learning rate of the head (default: --lr)", NOT_NEGATIVE)
    body_lr: float | None = flag(TRAINING, None, "peak rate of the pretrained body (default: --lr)", NOT_NEGATIVE)
    layer_decay: float = flag(TRAINING, 1.0, "each layer of the body has this share of the next one's rate", UP_TO_ONE)
    bias_lr_scale: float = flag(TRAINING, 1.0, "biases have this many times their layer's rate", NOT_NEGATIVE)
    freeze_body_steps: int = flag(TRAINING, 0, "keep the pretrained body frozen for this many steps", NOT_NEGATIVE)
    schedule: str = flag(
        TRAINING,
        "constant",
        "decay of the rate; step divides it by 10 at 1/3 and 7/12 after the warm-up",
        choices=SCHEDULES,
    )
    lr_drops: list[float] = flag(TRAINING, [], "epochs after which --schedule multistep divides the rate by 10", EPOCHS)
    warmup_steps: int = flag(TRAINING, 0, "steps over which the rate rises linearly", NOT_NEGATIVE)
    warmup_epochs: float = flag(TRAINING, 0.0, "length of the warm-up in epochs, in place of steps", NOT_NEGATIVE)
    momentum: float = flag(TRAINING, 0.9, "SGD's momentum, or Adam's first beta", BELOW_ONE)
    nesterov: bool = flag(TRAINING, True, "Nesterov's momentum, for SGD")
    momentum_dtype: str = flag(TRAINING, "fp32", "type of the head's momentum", choices=("fp32", "bf16"))
    weight_decay: float = flag(TRAINING, 5e-4, "weight decay of the backbone and the head", NOT_NEGATIVE)
    decay_norm_bias: bool = flag(
        TRAINING, True, "decay norms, biases and a transformer's positions too; --no_decay_norm_bias spares them"
    )
    clip_grad_norm: float = flag(
        TRAINING, 0.0, "largest norm of the backbone's gradient; 0 means no limit", NOT_NEGATIVE
    )

    gpus: str | None = flag(DEVICES, None, "one replica and shard on each: 0,1,2,3 or 0,0 or cpu,cpu (default: all)")
    model_parallel: bool = flag(DEVICES, True, "shard the head; --no_model_parallel keeps it on the first GPU")
    precision: str = flag(DEVICES, "fp32", "type of convolutions and products (fp32 uses TF32 on GPUs)", choices=DTYPES)
    gradient_dtype: str = flag(
        DEVICES, "fp32", "type in which GPUs and nodes sum the backbone's gradient", choices=DTYPES
    )
    compile: bool = flag(DEVICES, False, "the fast path: torch.compile the backbone, and turn --compile_head on")
    compile_head: bool = flag(DEVICES, False, "torch.compile the head's elementwise work, if a compiler works")
    cuda_graphs: bool = flag(DEVICES, True, "replay a compiled backbone as CUDA graphs; --no_cuda_graphs does without")

    recipe_values: dict[str, Any] | None = field(default=None)  # no flag: what the recipe held when it was last read
    lenient_reading: list[str] = field(default_factory=list)  # no flag: see utils/checkpoint/upgrade.py
    flags: list[str] = field(default_factory=list)  # no flag: those that these options were parsed from

    def __post_init__(self) -> None:
        for option in FLAGS:
            value, limit, choices = getattr(self, option.name), option.metadata["limit"], option.metadata["choices"]
            if limit:
                limit.require(option.name, value)
            if value is not None and choices and value not in choices:
                own = "; for one of your own, run its script, or add --code FILE" if choices is MARGINS else ""
                raise UserError(f"--{option.name} {value}: choose from {', '.join(choices)}{own}")
        require_pixel_statistics(self.mean or None, self.std or None)
        if self.warmup_steps and self.warmup_epochs:
            raise UserError("--warmup_steps and --warmup_epochs both set the length of the warm-up: give only one")
        if self.margin is not None and self.margin_by_size:
            raise UserError("--margin and --margin_by_size both set the margin: give only one")
        if self.margin_by_size and self.margin_type.default_margin is None:
            raise UserError(f"--margin_by_size: --loss {self.loss} has no margin; choose one that has, such as arcface")
        if self.margin_by_size and self.loss == "sphereface" and self.margin_by_size[0] < 1:
            raise UserError("--margin_by_size: sphereface multiplies the angle by its margin, so give 1 or more")
        if (self.schedule == "multistep") != bool(self.lr_drops):
            raise UserError(
                "--schedule multistep and --lr_drops go together, as in --schedule multistep --lr_drops 40 70"
            )
        if self.plain_head and self.sample_rate < 1:
            raise UserError("--plain_head builds every logit, so it can't go with --sample_rate: drop one of them")
        if self.images_per_identity and self.batch_size % self.images_per_identity:
            raise UserError(f"--batch_size {self.batch_size}: make it a multiple of --images_per_identity")
        if self.flipped_classes and (self.flip or not self.data_path):
            raise UserError("--flipped_classes needs a --data_path, and --flip 0, since flips then change the class")
        if self.keep_centers and self.pretrained in (None, "none", "imagenet"):
            raise UserError("--keep_centers takes the centres from a run: name its folder with --pretrained")
        if (self.hold_out or self.min_images) and not self.data_path:
            raise UserError("--hold_out and --min_images shape a set of your own: name it with --data_path")
        if not self.data_path and not self.num_classes:
            raise UserError("--num_classes 0: the built-in identities need a number; give one, or a --data_path")

    @property
    def data_paths(self) -> list[str]:
        return list_of_paths(self.data_path)

    @property
    def backbone_settings(self) -> dict[str, Any]:
        return parse_backbone_args(self.backbone_args)

    @property
    def own_workspace_mib(self) -> float:
        """What a shard takes before the room for its probabilities."""
        return self.workspace_mib or WORKSPACE_MIB

    @property
    def batch_bytes(self) -> int:
        """Of a batch's pixels."""
        return self.batch_size * math.prod(self.size) * 3

    @property
    def margin_type(self) -> type[Margin]:
        return MARGINS[self.loss]

    @property
    def mirror(self) -> bool:
        """Whether an embedding adds the features of the mirror image."""
        return self.flip > 0

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return parse_size(self.image_size)


FLAGS = [option for option in fields(Options) if option.metadata]
DEFAULTS = {option.name: option.metadata["default"] for option in FLAGS}


def list_of_paths(data_path: str | list[str] | None) -> list[str]:
    """`data_path` is a list only if it names several sets."""
    if not data_path:
        return []
    return [data_path] if isinstance(data_path, str) else list(data_path)


def parse_size(text: str) -> tuple[int, int]:
    """Height and width, of a text that SIZE accepts."""
    sides = text.split("x")
    return int(sides[0]), int(sides[-1])


def require_pixel_statistics(mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
    if any(each is not None and np.shape(each) != (3,) for each in (mean, std)):
        raise UserError("--mean and --std each take three numbers: give those of red, green and blue")
    if std is not None and not all(0 < value < math.inf for value in std):
        raise UserError(f"--std {' '.join(map(str, std))}: each must be above 0")
    if not all(0 <= value <= 1 for each in (mean, std) if each is not None for value in each):
        raise UserError("--mean and --std are of pixels from 0 to 1: divide both by 255")


def parse_backbone_args(texts: Sequence[str]) -> dict[str, Any]:
    """Of texts that SETTINGS accepts. The last of one name counts, "none" leaves it out, and 16,8 is a tuple."""
    settings: dict[str, Any] = {}
    for name, value in dict(text.split("=", 1) for text in texts).items():
        if name == "hub_config":
            settings[name] = value
        elif "," in value:
            settings[name] = tuple(number_or_text(part) for part in value.strip("()[],").split(","))
        elif value.lower() in ("yes", "on", "no", "off"):  # as text, all would be true
            settings[name] = value.lower() in ("yes", "on")
        elif value.lower() != "none":
            settings[name] = number_or_text(value)
    return settings


def merge_backbone_args(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    return list({text.partition("=")[0]: text for text in (*earlier, *later)}.values())


def number_or_text(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.lower(), text)


class Parser(argparse.ArgumentParser):
    """Every script's. It complains in one line, and takes no abbreviation, which a later flag could make ambiguous."""

    def __init__(self, description: str | None, **settings: Any) -> None:
        super().__init__(_program(), description=description, allow_abbrev=False, **settings)

    def parse(self, argv: Sequence[object] | None) -> argparse.Namespace:
        """A program may pass numbers and paths among its flags."""
        return self.parse_args(None if argv is None else [str(flag) for flag in argv])

    def add_shared_names(self) -> None:
        self.add_argument("--shared_names", choices=("same", "apart"), help=SHARED_NAMES_HELP)

    def error(self, message: str) -> NoReturn:
        if re.search(r"unrecognized.* --\w+-\w", message):
            message += " (flags are spelt with underscores)"
        raise UserError(f"{message}; see --help")


class LastOneWins(argparse.Action):
    """For --data_path, which people repeat in the hope of adding a set."""

    def __call__(self, parser: object, flags: argparse.Namespace, paths: Any, name: str | None = None) -> None:
        earlier = getattr(flags, self.dest, None)
        if earlier and earlier != paths:
            note(f"the last {name} replaces {' '.join(map(str, earlier))}; to use several sets, write {name} A B")
        setattr(flags, self.dest, paths)


def _program() -> str | None:
    """As the user has typed it. For a plain script, argparse knows that itself."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is None:
        return None
    if spec.name.partition(".")[0] == "shardhead":
        return f"shardhead {spec.name.rpartition('.')[2]}"
    return f"python -m {spec.name}"
