"""The flags of the scripts that load a model."""

import argparse
import inspect

from tools.detecting.detector import DETECTOR_HELP
from utils.devices import parse_devices, prepare_devices
from utils.options import DTYPES, WORKERS_HELP, Parser
from utils.user_code import add_code_flag

from .model import Model, load_model


def checkpoint_parser(description: str | None, checkpoint: str, embeds: bool = True) -> Parser:
    """With the flags of every script that loads a model. `checkpoint` is that flag's help."""
    parser = Parser(description)
    parser.add_argument("--checkpoint", required=True, metavar="RUN", help=checkpoint)
    add_code_flag(parser)
    parser.add_argument("--backbone", metavar="NAME", help="the network of a file of weights, or in place of a run's")
    if embeds:
        parser.add_argument("--gpus", help="such as 0,1,2,3 or cpu (default: all GPUs, else the CPU)")
        parser.add_argument("--batch_size", type=int, default=256, metavar="N", help="over all GPUs (default: 256)")
        parser.add_argument("--num_workers", type=int, metavar="N", help=WORKERS_HELP)
        parser.add_argument("--precision", default="fp32", choices=DTYPES, help="to embed in (default: fp32)")
    return parser


def model_parser(description: str | None, embeds: bool = True) -> Parser:
    """With the flags that `model_from_flags` passes to `load_model`, under the same names."""
    models = f"a run, one of its checkpoints, {'an ONNX file, ' * embeds}a file of weights, or timm:NAME"
    parser = checkpoint_parser(description, models, embeds)
    group = parser.add_argument_group("for a model from elsewhere, or to override a model's own preprocessing")
    if embeds:
        parser.add_argument("--detector", metavar="FILE", help=f"{DETECTOR_HELP}; or none, if the images are crops")
        group.add_argument("--onnx_output", metavar="NAME", help="the embedding, if several outputs could be")
    group.add_argument("--backbone_args", nargs="+", action="extend", metavar="K=V", help="the network's settings")
    group.add_argument("--feature_dim", type=int, metavar="N", help="(default: as the weights have it)")
    group.add_argument("--image_size", metavar="HxW", help="if the model leaves it open")
    for name in ("mean", "std"):
        group.add_argument(f"--{name}", type=float, nargs=3, metavar=("R", "G", "B"), help="of pixels from 0 to 1")
    group.add_argument("--raw_pixels", action="store_true", help="the model scales pixels from 0 to 255 itself")
    group.add_argument("--mirror", action="store_true", default=None, help="add the features of the mirror image")
    group.add_argument("--no_mirror", action="store_false", dest="mirror", help="don't, although the run did")
    group.add_argument("--bgr", action="store_true", help="the model takes blue first; --mean still starts with red")
    return parser


def model_from_flags(args: argparse.Namespace) -> Model:
    """For a script that `model_parser` serves. It prints the preprocessing."""
    prepare_devices(parse_devices(args.gpus), "fp32")
    keywords = inspect.signature(load_model).parameters
    model = load_model(**{name: value for name, value in vars(args).items() if name in keywords})
    print(f"preprocessing: {model.preprocessing}")
    return model
