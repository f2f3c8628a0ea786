"""Weights from elsewhere: ImageNet's, or a file in our layout or in the backbone's published one.

The backbone's tensors are found among the file's by their names and shapes.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from utils.errors import UserError
from utils.messages import listed

from .backbone import Backbone
from .patches import Size, require_known_grid, resized_positions
from .recognize import TRANSFORMERS, backbones_for, differ_in_colours, is_from_transformers
from .weight_file import read_file

# The names that DataParallel, torch.compile and a pickled nn.Module add, anywhere in a key.
WRAPPERS = {"module", "_orig_mod", "_modules", "_parameters", "_buffers"}
FAST_REID_NECKS = ("heads.bottleneck.", "heads.bottleneck.0.", "heads.bnneck.")
NECKS = ("neck.", "bottleneck.", "bnneck.", "bn_neck.", "feat_bn.", *FAST_REID_NECKS)
# Prefixes of layers that are no part of a network's body, so dropping them needs no warning.
OUTSIDE = ("classifier", "fc.", "head.", "heads.", "logits.", "pixel_mean", "pixel_std", *NECKS)
COUNTER = "num_batches_tracked"  # old files lack it, and it changes no feature


@dataclass
class Match:
    """One way to read a file: its keys under `prefix`, in our layout or in the backbone's published one."""

    prefix: str
    own_layout: bool
    keys: dict[str, str] = field(default_factory=dict)  # the backbone's key -> the file's
    missing: list[str] = field(default_factory=list)  # the backbone's keys
    misshapen: list[str] = field(default_factory=list)  # the backbone's keys
    surplus: list[str] = field(default_factory=list)  # the file's keys inside the backbone's layers
    unknown: list[str] = field(default_factory=list)  # the file's keys beside those layers
    resized: dict[str, Tensor] = field(default_factory=dict)  # by the backbone's key, to load in place of the file's

    @property
    def fits(self) -> bool:
        return not (self.missing or self.misshapen or self.surplus)


def unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def prefixes(key: str) -> list[str]:
    """The prefixes of "a.b.c" are "", "a." and "a.b."."""
    return ["", *(key[: index + 1] for index, letter in enumerate(key) if letter == ".")]


def find_matches(backbone: Backbone, weights: Mapping[str, Tensor], only_own: bool = False) -> list[Match]:
    """The prefixes and layouts under which the file has most of the backbone's names, with the best first."""
    ours = backbone.state_dict()
    if only_own:
        return [_match(backbone, ours, weights, "", own_layout=True)]
    known = {unwrapped(key) for key in ours}
    votes = Counter(
        (prefix, own_layout)
        for key in weights
        for prefix in prefixes(key)
        for own_layout in (True, False)
        if _our_name(backbone, key.removeprefix(prefix), own_layout) in known
    )
    most = max(votes.values(), default=0)
    likely = [_match(backbone, ours, weights, *reading) for reading, count in votes.items() if 2 * count > most]
    # A file of ours also matches the published layout under "body.", but that match would leave out its neck.
    matches = [
        match
        for match in likely
        if not any(
            own.own_layout and match.prefix.startswith(f"{own.prefix}body.") and len(own.keys) >= len(match.keys)
            for own in likely
        )
    ]
    return sorted(matches, key=lambda match: len(match.misshapen) - len(match.keys))


def find_neck(backbone: Backbone, weights: Mapping[str, Tensor], match: Match) -> dict[str, str]:
    """The neck's keys -> the file's, if that has one BatchNorm of a usual name right after the matched layers."""
    neck, used = backbone.neck, set(match.keys.values())
    left = {key for key in backbone.state_dict() if key not in match.keys and not key.endswith(COUNTER)}
    shapes = {name: value.shape for name, value in neck.state_dict().items()}
    if not isinstance(neck, nn.BatchNorm1d) or left != {f"neck.{name}" for name in shapes if name != COUNTER}:
        return {}
    for parent in reversed(prefixes(match.prefix)):
        near = {key.removeprefix(parent): weights[key] for key in weights if key.startswith(parent) and key not in used}
        found = [name for name in NECKS if f"{name}running_var" in near]
        if not found:
            continue
        theirs = {key.removeprefix(found[0]): value.shape for key, value in near.items() if key.startswith(found[0])}
        after_a_dropped_layer = any(
            key.endswith("weight") and value.shape[:2] == (neck.num_features,) * 2 and not key.startswith(OUTSIDE)
            for key, value in near.items()
        )
        if len(found) > 1 or after_a_dropped_layer or {**theirs, COUNTER: None} != {**shapes, COUNTER: None}:
            return {}
        return {f"neck.{name}": parent + found[0] + name for name in theirs if theirs[name] == shapes.get(name)}
    return {}


def _match(
    backbone: Backbone, ours: Mapping[str, Tensor], weights: Mapping[str, Tensor], prefix: str, own_layout: bool
) -> Match:
    match, known, others = Match(prefix, own_layout), {unwrapped(key): key for key in ours}, []
    for key in weights:
        name = _our_name(backbone, key.removeprefix(prefix), own_layout) if key.startswith(prefix) else None
        if not name:
            continue
        if name in ours:
            match.keys[name] = key
        elif name in known:
            match.keys[known[name]] = key
        else:
            others.append(key)
    layers = {key.removeprefix(prefix).split(".")[0] for key in match.keys.values()}
    for key in others:
        if own_layout or key.removeprefix(prefix).split(".")[0] in layers:
            match.surplus.append(key)
        elif not key.removeprefix(prefix).startswith(OUTSIDE):
            match.unknown.append(key)
    required = tuple(filter(None, backbone.published.values()))
    if own_layout:  # layers that a subclass has added beside the body and the neck may be new
        required = ("body.", "neck.") if any(key.startswith("body.") for key in ours) else ("",)
    match.missing = [key for key in ours if key.startswith(required) and key not in match.keys and COUNTER not in key]
    match.misshapen = [key for key in ours if key in match.keys and weights[match.keys[key]].shape != ours[key].shape]
    return match


def _our_name(backbone: Backbone, key: str, own_layout: bool) -> str | None:
    if not own_layout:
        for theirs, ours in backbone.published.items():
            if key.startswith(theirs):
                return None if ours is None else ours + key.removeprefix(theirs)
    return key


class FileWeights(dict[str, Tensor]):
    """All tensors of a file, by their path of keys, such as "state_dict.backbone.conv1.weight"."""


@dataclass(frozen=True)
class Loaded:
    """What `load_weights` did. As a string, it is the report for the user."""

    source: str
    prefix: str  # where in the file the backbone was
    keys: dict[str, str]  # the backbone's key -> the file's
    untrained: list[str]  # the backbone's tensors that are as it was built
    dropped: list[str]  # the file's tensors that were not used
    unknown: list[str]  # those of `dropped` that lie beside the body's layers, and may have been part of the body
    resized: list[str]  # the backbone's position embeddings, if the file's were for another size of image
    size: Size | None  # the weights' own, if it was known

    def __str__(self) -> str:
        place = f" from {self.prefix}*" if self.prefix else ""
        report = (
            f"{self.source}: loaded {len(self.keys)} tensors{place}; "
            f"dropped {_layers(self.dropped, self.keys.values())}; left untrained {_layers(self.untrained, self.keys)}"
        )
        if self.resized:
            report += f"\nnote: {self.resizing}"
        if self.unknown:
            report += (
                f"\nwarning: {self.source} is of another network, with layers that this backbone lacks "
                f"({_layers(self.unknown, self.keys.values())}); without them, the features are not that network's"
            )
        return report

    @property
    def resizing(self) -> str:
        names = listed([self.keys[key] for key in self.resized], most=1)
        guess = "" if self.size else "; it is taken to be for the model's usual size, or else a square"
        return f"{self.source} is for another size of image, so its positions were resized ({names}){guess}"


def read_weights(source: str, backbone: Backbone) -> Mapping[str, Any]:
    """The tensors that --pretrained names: "imagenet", FILE or FILE:PART."""
    if source != "imagenet":
        return read_tensors(source, f"--pretrained {source}")
    if backbone.imagenet is None:
        raise UserError("--pretrained imagenet: this backbone has no such weights; pass none or a file")
    try:
        return backbone.imagenet()
    except Exception as error:  # each downloader has errors of its own
        way_out = "fetch them elsewhere and pass --pretrained FILE, or pass --pretrained none"
        raise UserError(f"--pretrained imagenet: the weights can't be downloaded ({error}); {way_out}") from None


def read_tensors(path: str, source: str) -> FileWeights:
    """`path` is FILE, or FILE:PART for the tensors whose keys start with PART. Errors name `source`."""
    file, _, part = path.rpartition(":")
    if os.path.exists(path) or not os.path.isfile(file):
        file, part = path, ""
    weights = FileWeights()
    for wrapped, tensor in _tensors(read_file(file, source)):
        key = unwrapped(wrapped)
        if key in weights and not torch.equal(weights[key], tensor):
            raise UserError(f"{source} has both {wrapped} and another {key}: save one of them with torch.save")
        weights[key] = tensor
    if not weights:
        raise UserError(f"{source} holds no tensors with names: save a state dict with torch.save")
    if not part:
        return weights
    prefix = unwrapped(part).rstrip(".") + "."
    chosen = FileWeights({key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)})
    if not chosen:
        raise UserError(f"{source}: no key starts with {prefix}; leave out :{part} to see what the file offers")
    return chosen


def load_weights(backbone: Backbone, weights: Mapping[str, Tensor], source: str, size: Size | None = None) -> Loaded:
    """Loads the whole body, or refuses. Layers beside it, or that the published layout lacks, may stay untrained.

    `size` is that of the images which the weights were trained on, if it is known.
    """
    is_a_file = isinstance(weights, FileWeights)
    # A run's own weights are read under their own names only. AdaFace's have a "body." too, beside others.
    of_a_run = (
        not is_a_file and any(key.startswith("body.") for key in weights) and "input_layer.0.weight" not in weights
    )
    matches = find_matches(backbone, weights, only_own=of_a_run)
    size = size or (backbone.trained_size if is_a_file else None)
    for each in matches:
        theirs = {ours: weights[key] for ours, key in each.keys.items()}
        if is_a_file and not (each.missing or each.surplus) and all("pos_embed" in key for key in each.misshapen):
            require_known_grid(backbone, theirs, size, source)
        each.resized = resized_positions(backbone, theirs, size, is_published=is_a_file and not size)
        each.misshapen = [key for key in each.misshapen if key not in each.resized]
    if not any(match.fits for match in matches):
        raise UserError(f"{source} doesn't fit: {_why_not(backbone, weights, matches)}")
    match = _only_one([match for match in matches if match.fits], weights, source)
    _require_its_colours(backbone, weights, match, source)
    keys, ours = match.keys | find_neck(backbone, weights, match), backbone.state_dict()
    try:
        backbone.load_state_dict({**ours, **{key: weights[theirs] for key, theirs in keys.items()}, **match.resized})
    except RuntimeError:
        raise UserError(f"{source} has quantised, sparse or empty tensors: save plain ones") from None
    used = set(keys.values())
    untrained = [key for key in ours if key not in keys and not key.endswith(COUNTER)]
    in_copies = {key for other in matches if other.fits for key in other.keys.values()}
    unknown = [key for key in match.unknown if key not in in_copies]
    dropped = [key for key in weights if key not in used]
    return Loaded(source, match.prefix, keys, untrained, dropped, unknown, list(match.resized), size)


def _require_its_colours(backbone: Backbone, weights: Mapping[str, Tensor], match: Match, source: str) -> None:
    """AdaFace's weights fit CVLface's network, and the other way round, but give wrong features there."""
    names = backbones_for(weights)
    if len(names) == 1 and differ_in_colours(names[0], backbone.name):
        cause = f"is laid out as a file for --backbone {names[0]}, which takes the colours in the other order"
        raise UserError(f"{source} {cause}: pass that, or insist by naming it as FILE:{match.prefix.rstrip('.')}")


def _tensors(content: Any, path: tuple[str, ...] = (), parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor) and path:
        yield ".".join(path), content.detach()
    elif isinstance(content, Mapping | list | tuple) and id(content) not in parents:
        items = content.items() if isinstance(content, Mapping) else enumerate(content)
        for key, value in items:
            if isinstance(key, str | int):
                yield from _tensors(value, (*path, str(key)), (*parents, id(content)))


def _only_one(matches: list[Match], weights: Mapping[str, Tensor], source: str) -> Match:
    """The network at the top of the file, or any of several equal ones. Otherwise the user must choose."""
    first = matches[0]
    for match in matches:
        if match.prefix in ("", "state_dict."):
            return match
    if all(
        key in match.keys and torch.equal(weights[theirs], weights[match.keys[key]])
        for match in matches[1:]
        for key, theirs in first.keys.items()
    ):
        return first
    # The shortest names that tell them apart, so that a neck beside the body is chosen with it.
    paths = [match.prefix.split(".")[:-1] for match in matches]
    for depth in range(1, max(map(len, paths)) + 1):
        parts = sorted({".".join(path[:depth]) for path in paths})
        if len(parts) == len(paths):
            break
    choices = " or ".join(f"FILE:{part}" for part in parts)
    raise UserError(f"{source} holds {len(matches)} networks that fit: choose one, as {choices}")


def _why_not(backbone: Backbone, weights: Mapping[str, Tensor], matches: list[Match]) -> str:
    way_out = "check --backbone, --feature_dim and --image_size, and any --backbone_args"
    if is_from_transformers(weights):
        return TRANSFORMERS
    if (names := backbones_for(weights)) and backbone.name not in names:
        colours = "; only AdaFace's takes blue first" if len(names) > 1 else ""
        return f"it has the layers of another network; pass --backbone {' or '.join(names)}{colours}"
    if not matches or 4 * len(matches[0].keys) <= len(matches[0].missing):  # a few names agree by chance
        return f"its names, such as {next(iter(weights), None)}, are not the backbone's; {way_out}"
    match, ours = matches[0], backbone.state_dict()
    shapes = {key: list(weights[match.keys[key]].shape) for key in match.misshapen}
    problems = [f"it lacks {key}" for key in match.missing]
    problems += [f"it has {key}, and the backbone does not" for key in match.surplus]
    problems += [f"its {match.keys[k]} is {shapes[k]}, and the backbone's {list(ours[k].shape)}" for k in shapes]

    last = [key for key in ours if ours[key].dim()][-1]
    if shapes.get(last) and last.startswith(("neck.", "body.projection.")):
        width = shapes[last][0]
        if len(problems) == len(shapes) and all(shapes[key] == [width, *ours[key].shape[1:]] for key in shapes):
            return f"its last layer gives {width} features, not {len(ours[last])}; pass --feature_dim {width}"
        way_out = f"check --backbone and --image_size, with --feature_dim {width}"
    kind = "it is an IBN network, and " if any(".IN." in key for key in match.surplus) else ""
    more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    return f"{kind}{problems[0]}{more}; {way_out}"


def _layers(keys: Collection[str], others: Iterable[str]) -> str:
    """The shortest names that cover `keys` and none of `others`."""
    taken = {prefix for key in others for prefix in prefixes(key)}
    names = []
    for key in keys:
        free = [prefix for prefix in prefixes(key) if prefix not in taken]
        names.append(free[0].rstrip(".") if free else key)
    return listed(list(dict.fromkeys(names)), most=6) or "nothing"


def file_of(source: str) -> Path:
    """The FILE of a FILE or FILE:PART."""
    return Path(source if os.path.exists(source) else source.rpartition(":")[0] or source)
