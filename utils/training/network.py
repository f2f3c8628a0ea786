"""The backbone's first weights. And checks that it is the network which they belong to, and which others can load."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from models import BACKBONES, Backbone, Probe, Replicas, build_backbone, load_weights, read_weights
from models.patches import require_whole_patches
from models.recognize import differ_in_colours
from utils.checkpoint.trained import (
    another_network,
    checkpoint_around,
    insightface_backbone,
    read_trained,
    stored_backbone,
)
from utils.errors import UserError, first_sentence, may_be_out_of_memory
from utils.messages import warn
from utils.options import Options, parse_backbone_args
from utils.randomness import keeping_generators


def load_pretrained(replicas: Replicas, options: Options) -> None:
    first = replicas.backbones[0]
    source = options.pretrained or first.default_weights
    if source == "none" or options.resume:  # a resumed run has its weights in its checkpoint
        return
    if source != "imagenet" and Path(source).is_dir():
        source = str(insightface_backbone(Path(source)) or source)
    weights, probe = _read_pretrained(source, first, options)
    stored = stored_backbone(source)
    if stored and differ_in_colours(stored.name, first.name):
        raise UserError(f"--pretrained {source} takes the colours in the other order: pass --backbone {stored.name}")
    about = f" (a {stored.name})" if stored and stored.name != first.name else ""
    print(load_weights(first, weights, f"--pretrained {source}{about}", stored.size if stored else None))
    replicas.load_state_dict(replicas.state_dict())
    if probe:
        replicas.set_pixel_statistics(probe.mean, probe.std)


def _read_pretrained(source: str, backbone: Backbone, options: Options) -> tuple[Mapping[str, Tensor], Probe | None]:
    if source != "imagenet" and Path(source).is_dir():
        # Kept centres belong to the training weights, and not to their moving average.
        trained = read_trained(source, averaged=not options.keep_centers)
        return trained.weights, trained.probe
    weights, stored = read_weights(source, backbone), stored_backbone(source)
    return weights, stored.probe if stored else None


def check_network(replicas: Replicas, options: Options) -> None:
    if options.resume:  # it is compared with its checkpoint instead
        return
    backbone = replicas.backbones[0]
    require_whole_patches(backbone, options.size)
    with keeping_generators(replicas.devices):  # building a network draws its weights
        if difference := _difference_from_registered(backbone, options):
            warn(
                f"this run's backbone is not --backbone {options.backbone} as it is registered ({difference}), so "
                "evaluate.py and export.py will refuse the run: register a backbone of your own, as in "
                "examples/new_backbone.py, and name it with --backbone, now or when you load the run"
            )
        _require_pretrained_network(backbone, options)


def _difference_from_registered(backbone: Backbone, options: Options) -> str:
    """How the backbone differs from the one that other scripts would build for this run, or ""."""
    if options.backbone not in BACKBONES and not options.backbone.startswith("timm:"):
        return "none has that name"
    try:
        probe = Probe.of(backbone, options.size)
        registered = build_backbone(options.backbone, options.feature_dim, options.size, options.backbone_settings)
        registered.load_state_dict(backbone.state_dict())
        probe.restore(registered)
        return "" if probe.fits(registered.to(backbone.gain.device)) else "it computes other features"
    except Exception as error:
        if may_be_out_of_memory(error):  # the first step will say more
            return ""
        if isinstance(error, UserError) or "CUDA error" in str(error):
            raise
        if "state_dict" in str(error):
            return "it has other layers"
        if options.backbone.startswith("timm:") and type(backbone) is Backbone:
            cause = f"fails on images of {options.image_size} ({first_sentence(error)})"
            way_out = "pass the --image_size that it was made for, and check any --backbone_args"
            raise UserError(f"--backbone {options.backbone} {cause}: {way_out}") from None
        cause = f"this run's backbone can't embed made-up images (it fails by itself: {first_sentence(error)})"
        warn(f"{cause}, so evaluate.py and export.py may fail too: let its forward need only the images and its inputs")
        return ""


def _require_pretrained_network(backbone: Backbone, options: Options) -> None:
    """Refuses --pretrained if the same backbone, at the same size, now computes other features from those weights."""
    source = options.pretrained or "none"
    if source in ("none", "imagenet") or checkpoint_around(Path(source)):
        return
    stored = stored_backbone(source, averaged=not options.keep_centers)
    if not (stored and stored.probe and (stored.name, stored.size) == (options.backbone, options.size)):
        return
    if not stored.probe.fits(backbone):
        registered = build_backbone(stored.name, stored.feature_dim, stored.size, parse_backbone_args(stored.args))
        weights, probe = _read_pretrained(source, registered, options)
        assert probe is not None
        probe.restore(registered)
        is_whole = not load_weights(registered, weights, f"--pretrained {source}").untrained
        if not (is_whole and probe.fits(registered.to(backbone.gain.device))):
            way_out = "pass a checkpoint's backbone.pt, or register the present network under another name"
            raise UserError(f"--pretrained {another_network(source, stored.name)}; to take only its weights, {way_out}")
