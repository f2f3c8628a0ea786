"""When `build` is over: is the backbone the one that --pretrained trained, and can other scripts load it?"""

import os
from pathlib import Path

from models import BACKBONES, Backbone, Probe, Replicas, build_backbone
from models.patches import require_whole_patches
from models.replay import Rewind
from utils.checkpoint.trained import exported_facts, insightface_backbone, probe_of_file, read_latest, weights_file
from utils.errors import UserError, first_sentence, may_be_out_of_memory
from utils.evaluation.loading import load_model
from utils.messages import warn
from utils.options import Options


def check_network(replicas: Replicas, options: Options) -> None:
    if options.resume:  # it is compared with its checkpoint instead
        return
    rewind, backbone = Rewind(replicas.devices), replicas.backbones[0]  # building a network draws its weights
    require_whole_patches(backbone, options.size)
    if difference := _difference_from_registered(backbone, options):
        warn(
            f"this run's backbone is not --backbone {options.backbone} as it is registered ({difference}), so "
            "evaluate.py and export.py will refuse the run: register a backbone of your own, as in "
            "examples/new_backbone.py, and name it with --backbone, now or when you load the run"
        )
    _require_pretrained_network(backbone, options)
    rewind()


def _difference_from_registered(backbone: Backbone, options: Options) -> str:
    """It does what `load_backbone` will do. The result is empty if that gives the same network."""
    if options.backbone not in BACKBONES and not options.backbone.startswith("timm:"):
        return "none has that name"
    try:
        probe = Probe.of(backbone, options.size)
        registered = build_backbone(options.backbone, options.feature_dim, options.size, options.backbone_settings)
        registered.load_state_dict(backbone.state_dict())
        probe.restore(registered)
        return "" if probe.fits(registered.to(backbone.gain.device)) else "it computes other features"
    except Exception as error:
        if isinstance(error, RuntimeError) and may_be_out_of_memory(error):  # the first step will say more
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
    """Another --backbone or size is taken to be meant. So is this trainer's change to a network that loads rightly."""
    source = options.pretrained or "none"
    if source in ("none", "imagenet") or not os.path.exists(source):
        return
    if os.path.isdir(source):
        if insightface_backbone(Path(source)):
            return
        averaged = not options.keep_centers
        checkpoint, probe = read_latest(Path(source), lambda it: it.probe(weights_file(it, averaged)), quietly=True)
        name, file = checkpoint.manifest["options"]["backbone"], str(checkpoint.folder / "backbone.pt")
    else:
        name, file = exported_facts(Path(source)).get("backbone"), ""
        probe = probe_of_file(source) if name == options.backbone else None  # it reads the whole file
    if probe and name == options.backbone and probe.size == options.size and not probe.fits(backbone):
        try:
            load_model(source, gpus=str(backbone.gain.device).removeprefix("cuda:"), averaged=not options.keep_centers)
        except UserError as error:
            way_out = f"pass --pretrained {file}" if file else "register the present network under another name"
            raise UserError(f"--pretrained {error}; to take only its weights, {way_out}") from None
