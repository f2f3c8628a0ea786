"""Write a model as ONNX (FILE.onnx) or as a plain state dict (FILE.pt or FILE.pth)."""

import io
from argparse import Namespace
from base64 import b64encode
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from models import Backbone, Probe, features_of
from models.probe import made_up_inputs
from tools.exporting.onnx_export import (
    DEFAULT_OPSET,
    INSIGHTFACE_SIZE,
    OPSETS,
    for_insightface,
    onnx_file,
    unreachable,
)
from tools.loading.flags import model_from_flags, model_parser
from tools.loading.model import Model
from tools.loading.weights import Preprocessing
from tools.outputs import require_output_file, write_outputs
from utils.checkpoint.history import stored_history
from utils.errors import UserError
from utils.messages import note
from utils.outputs import record_in

MOST_IN_ONNX = 2**16  # checksums of training images
TOLERANCE = 1e-4  # of each feature vector's difference, relative to its length
Network = Callable[[Tensor, dict[str, Tensor]], Tensor]  # from normalised images and further inputs to features
Exported = tuple[bytes, Network]  # the file, and the model that those bytes load as


def preprocessing(backbone: Backbone, used: Preprocessing) -> dict[str, object]:
    """All that a user of the ONNX file must know. docs/export.md turns it into code."""
    return {
        "format_version": 1,
        "height": used.size[0],
        "width": used.size[1],
        "channels": "RGB",
        "resize": "bicubic",
        "layout": "NCHW",
        "divide_by": 255,
        "mean": backbone.mean,
        "std": backbone.std,
        "add_mirror": used.mirror,
        "expects_crops": used.expects_crops,
        "inputs": backbone.input_names,
        "steps": "resize the whole image as Pillow does, a JPEG after a draft to 1.4 times the longer side; "
        "input = (pixels / divide_by - mean) / std, in float32; "
        "if add_mirror, add the features of the image mirrored left to right; scale the features to unit length",
    }


def as_onnx(backbone: Backbone, used: Preprocessing, trained_on: np.ndarray, opset: int) -> Exported:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch.onnx needs it)
    except ImportError:
        raise UserError("ONNX needs optional packages: pip install onnx onnxscript onnxruntime") from None
    about, sample = preprocessing(backbone, used), trained_on[:MOST_IN_ONNX].astype("<i8")  # the lowest are random
    if len(sample):
        about["trained_on"] = {"checksums": b64encode(sample.data).decode(), "share": len(sample) / len(trained_on)}
    content = onnx_file(backbone, used.size, opset, about)
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise unreachable(opset, error) from None

    def run(images: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        given = {"images": images.contiguous(), **inputs}
        feed = {each.name: given[each.name].numpy() for each in session.get_inputs()}
        return torch.from_numpy(session.run(None, feed)[0])

    return content, run


def as_state_dict(backbone: Backbone, model: Model) -> Exported:
    source, used, trained_on = model.source, model.preprocessing, trained_images(model)
    assert source
    if used.bgr or source.only_the_trunk:
        cause = "--bgr" if used.bgr else f"a {source.name} without its embedding layer"
        raise UserError(f"a state dict can't hold {cause}: end --out in .onnx")
    state = OrderedDict(backbone.state_dict())
    # For evaluate.py. `load_state_dict` looks only for its own layers' names there, so it stays a plain state dict.
    about = {"backbone": source.name, "backbone_args": source.args, "feature_dim": source.feature_dim}
    about |= preprocessing(backbone, used)
    probe = Probe.of(backbone, used.size)
    about["probe"] = asdict(probe)
    if len(trained_on):
        about["trained_on"] = torch.from_numpy(trained_on)
    state._metadata = {"shardhead": about}  # type: ignore[attr-defined]
    file = io.BytesIO()
    torch.save(state, file)
    loaded = model.backbone()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return file.getvalue(), partial(features_of, loaded)


def trained_images(model: Model) -> np.ndarray:
    """The checksums, ascending, by which a score or a --hold_out avoids them. A model that is shipped names nobody."""
    checksums = [each.checksums for each in model.trained]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *checksums]))


def first_weights(source: Path) -> list[Path]:
    """Where the run's --pretrained may be: from this folder, and from the one that the run began in."""
    if not source.is_dir():
        return []
    checkpoint = stored_history(source)[0]
    folders = ["", *(start["working_folder"] for start in record_in(checkpoint.run / "run.json").get("starts", []))]
    return [Path(folder, checkpoint.manifest["options"]["pretrained"] or "none") for folder in folders]


@torch.no_grad()
def largest_difference(
    backbone: Backbone, exported: Network, feed: Callable[[Tensor], Tensor], size: tuple[int, int]
) -> float:
    """`feed` turns pixels into the exported model's input."""
    differences = []
    for batch_size in (1, 3):
        pixels = torch.randint(256, (batch_size, *size, 3), dtype=torch.uint8)
        inputs = made_up_inputs(backbone.input_names, batch_size)
        expected, found = features_of(backbone, backbone.normalize(pixels), inputs), exported(feed(pixels), inputs)
        differences.append((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12))
    return float(torch.cat(differences).max())


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    opsets = f"from {OPSETS[0]} to {OPSETS[-1]}"
    parser = model_parser(__doc__, embeds=False)
    parser.set_defaults(gpus="cpu")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="its suffix chooses the format")
    parser.add_argument("--opset", type=int, metavar="N", help=f"of the ONNX file, {opsets} (default: {DEFAULT_OPSET})")
    parser.add_argument("--for", dest="package", choices=["insightface"], help="suit the input that this package feeds")
    args = parser.parse(argv)
    if args.checkpoint.lower().endswith(".onnx"):
        raise UserError(f"--checkpoint {args.checkpoint} is ONNX already: name its run, or its file of weights")
    if args.out.suffix not in (".onnx", ".pt", ".pth"):
        raise UserError(f"--out {args.out}: end the name in .onnx, or in .pt or .pth for a state dict")
    for flag, value in (("--opset", args.opset), ("--for", args.package)):
        if value is not None and args.out.suffix != ".onnx":
            raise UserError(f"{flag} {value} is for ONNX files: end --out in .onnx, or leave {flag} out")
    if args.opset is not None and args.opset not in OPSETS:
        cause = "PyTorch writes none so old" if args.opset < OPSETS[0] else "it needs an IR version above 9"
        raise UserError(f"--opset {args.opset}: {cause}; choose one {opsets}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    inputs = [args.checkpoint, *(args.code or []), *first_weights(Path(args.checkpoint))]
    require_output_file("--out", args.out, inputs)

    model = model_from_flags(args)
    backbone, used = model.backbone(), model.preprocessing
    if args.package and used.size != INSIGHTFACE_SIZE:
        raise UserError(
            f"--for insightface needs images of 112x112, and this model has {used.size[0]}x{used.size[1]}: "
            "train with --image_size 112, or leave --for out"
        )
    if args.package and backbone.inputs:
        cause = f"that package feeds only images, and this backbone takes {', '.join(backbone.inputs)} too"
        raise UserError(f"--for insightface: {cause}; leave --for out")
    shipped = for_insightface(backbone) if args.package else backbone
    if args.out.suffix == ".onnx":
        content, exported = as_onnx(shipped, used, trained_images(model), args.opset or DEFAULT_OPSET)
    else:
        content, exported = as_state_dict(backbone, model)
    difference = largest_difference(backbone, exported, shipped.normalize, used.size)
    if not difference <= TOLERANCE:
        way_out = "try another --opset" if args.opset else "export a .pt instead"
        raise UserError(f"{args.out} was not written: it differs from PyTorch by {difference:.1e}; {way_out}")
    write_outputs({args.out: content}, inputs)
    print(f"wrote {args.out}; it matches PyTorch to {difference:.1e}")
    if args.package and used.mirror:
        note("this model's scores add each mirror image's features, and the insightface package does not")
