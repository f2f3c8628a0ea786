"""Where a backbone's tensors lie among a file's, judged by names and shapes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from .backbone import Backbone

# The names that DataParallel, torch.compile and a pickled nn.Module add, anywhere in a key.
WRAPPERS = {"module", "_orig_mod", "_modules", "_parameters", "_buffers"}
FAST_REID_NECKS = ("heads.bottleneck.", "heads.bottleneck.0.", "heads.bnneck.")
NECKS = ("neck.", "bottleneck.", "bnneck.", "bn_neck.", "feat_bn.", *FAST_REID_NECKS)
# What is known to lie before or after a network's body, so that the body is whole without it.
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

    @property
    def fits(self) -> bool:
        return not (self.missing or self.misshapen or self.surplus)


def unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def prefixes(key: str) -> list[str]:
    """For "a.b.c", they are "", "a." and "a.b."."""
    return ["", *(key[: index + 1] for index, letter in enumerate(key) if letter == ".")]


def find_matches(backbone: Backbone, weights: Mapping[str, Tensor], only_own: bool = False) -> list[Match]:
    """The likely readings, fitting or not, with the closest first. `only_own` allows no prefix and no renaming."""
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
    # A file of ours holds the published layout too, under "body.". Reading only that would hide its last layers.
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
    """More of `match.keys`, if the file has one BatchNorm of a usual name that sees the same features as ours."""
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
        if key.startswith(prefix) and (name := _our_name(backbone, key.removeprefix(prefix), own_layout)):
            if our_key := name if name in ours else known.get(name):
                match.keys[our_key] = key
            else:
                others.append(key)
    layers = {key.removeprefix(prefix).split(".")[0] for key in match.keys.values()}
    for key in others:
        if own_layout or key.removeprefix(prefix).split(".")[0] in layers:
            match.surplus.append(key)
        elif not key.removeprefix(prefix).startswith(OUTSIDE):
            match.unknown.append(key)
    required = ("",) if own_layout else tuple(filter(None, backbone.published.values()))
    match.missing = [key for key in ours if key.startswith(required) and key not in match.keys and COUNTER not in key]
    match.misshapen = [key for key in ours if key in match.keys and weights[match.keys[key]].shape != ours[key].shape]
    return match


def _our_name(backbone: Backbone, key: str, own_layout: bool) -> str | None:
    if not own_layout:
        for theirs, ours in backbone.published.items():
            if key.startswith(theirs):
                return None if ours is None else ours + key.removeprefix(theirs)
    return key
