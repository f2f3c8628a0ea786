"""From the command line to Options: defaults, then a recipe, then a resumed run's options, then flags."""

import argparse
import difflib
import os
import re
import tomllib
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from utils.checkpoint.run_folder import checkpoint_steps, has_results, read_options
from utils.errors import UserError

from .options import GROUPS, Options

RECIPES = Path(__file__).resolve().parents[2] / "recipes"
_TYPES = typing.get_type_hints(Options)
_SHORTHANDS = {"loss": "am", "precision": "fp16"}
_METAVARS = {
    "data_path": "DATA", "val_path": "SET", "out_dir": "RUN", "resume": "RUN", "gpus": "LIST",
    "image_size": "HxW", "pretrained": "SOURCE", "loss_args": "K=V",
}  # fmt: skip


class Parser(argparse.ArgumentParser):
    """Complains in one line, and takes no abbreviation, which a later flag could make ambiguous."""

    def __init__(self, description: str | None, **settings: Any) -> None:
        super().__init__(description=description, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        if re.search(r"unrecognized.* --\w+-\w", message):
            message += " (flags are spelt with underscores)"
        raise UserError(f"{message}; see --help")


def parse_options(argv: Sequence[str] | None = None) -> Options:
    """In the result `resume` is None for a new run, and equals `out_dir` for one that continues."""
    flags = vars(_parser().parse_args(argv))
    run = _run_to_continue(flags)
    saved = read_options(run) if run else {}
    if run and (saved["max_steps"] or 0) <= checkpoint_steps(run)[-1]:
        saved["max_steps"] = None  # that stop has been reached
    saved.pop("profile", None)
    recipe = _read_recipe(flags["recipe"]) if flags.get("recipe", saved.get("recipe")) != saved.get("recipe") else {}

    layers = [saved, recipe, flags]
    if not any(layer.get("data_path") for layer in layers):
        layers.insert(0, _read_recipe("builtin"))
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.get("loss", values.get("loss")) != values.get("loss") and "loss" in values:
            values |= {"margin": None, "scale": None, "loss_args": []}  # they were meant for the other loss
        values |= layer

    values["resume"] = run and str(run)
    if run:
        values["out_dir"] = str(run)
    elif values.get("out_dir") and flags.get("resume") != "auto" and has_results(Path(values["out_dir"])):
        raise UserError(f"--out_dir {values['out_dir']} holds a run: choose another, or continue with --resume auto")
    options = Options(**values)
    options.data_path = options.data_path and os.path.abspath(options.data_path)  # a resume may start elsewhere
    options.val_path = [os.path.abspath(path) for path in options.val_path]
    return options


def _run_to_continue(flags: dict[str, Any]) -> Path | None:
    resume, out_dir = flags.get("resume"), flags.get("out_dir")
    if resume == "auto":
        if out_dir is None:
            raise UserError("--resume auto continues the run in --out_dir: name that folder too")
        return Path(out_dir) if checkpoint_steps(Path(out_dir)) else None
    if resume is None:
        return None
    if Path(resume, "manifest.json").exists():
        way_out = "name the run's folder, and to go back to this one, first move the later ones out of checkpoints/"
        raise UserError(f"--resume {resume} is a single checkpoint: {way_out}")
    if not checkpoint_steps(Path(resume)):
        raise UserError(f"--resume {resume}: no checkpoint is there; name a run's folder, or pass --resume auto")
    if out_dir and Path(out_dir).resolve() != Path(resume).resolve():
        print(f"note: a resumed run continues in its own folder, {resume}, and not in --out_dir {out_dir}")
    return Path(resume)


def _plain_type(name: str) -> type:
    """int for `int | None`, list for `list[str]`."""
    hint = _TYPES[name]
    return typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else typing.get_origin(hint) or hint


def _parser() -> Parser:
    parser = Parser(
        "Train an embedding with a head that is sharded over GPUs.",
        usage="%(prog)s [--gpus 0,1,2,3] [--data_path DATA] [--val_path SET] [--recipe NAME] [more flags]",
        epilog="Without --data_path, recipes/builtin.toml changes these defaults. --no_NAME turns a switch off.",
        argument_default=argparse.SUPPRESS,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=30),
    )
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    for option in fields(Options):
        name, kind, group = option.name, _plain_type(option.name), groups[option.metadata["group"]]
        help = _help(option.metadata)
        if kind is bool:
            group.add_argument(f"--{name}", action="store_true", help=help)
            group.add_argument(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
        else:
            metavar = _METAVARS.get(name) or {int: "N", float: "X"}.get(kind, "NAME")
            reading: dict[str, Any] = {"nargs": "+", "action": "extend"} if kind is list else {"type": kind}
            group.add_argument(f"--{name}", metavar=metavar, help=help, **reading)
        if value := _SHORTHANDS.get(name):
            group.add_argument(
                f"--{value}", dest=name, action="store_const", const=value, help=f"short for --{name} {value}"
            )
    return parser


def _help(about: Mapping[str, Any]) -> str:
    default = about["default"]
    choices = f": {', '.join(about['choices'])}" if about["choices"] else ""
    if isinstance(default, bool):
        default = "on" if default else "off"
    return about["help"] + choices + ("" if default in (None, []) else f" (default: {default})")


def _read_recipe(name: str) -> dict[str, Any]:
    path = Path(name) if name.lower().endswith(".toml") else RECIPES / f"{name}.toml"
    try:
        recipe = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        known = ", ".join(sorted(path.stem for path in RECIPES.glob("*.toml")))
        raise UserError(f"--recipe {name}: {error.strerror}; give a FILE.toml, or one of: {known}") from None
    except ValueError as error:
        raise UserError(f"--recipe {name} is not TOML in UTF-8 ({error}): write lines such as lr = 0.1") from None
    for key, value in recipe.items():
        if key not in _TYPES or key in ("recipe", "resume"):
            hint = "".join(f"; is {close} meant?" for close in difflib.get_close_matches(key, _TYPES.keys() - {key}, 1))
            raise UserError(f"--recipe {name}: a recipe can't set {key}{hint or '; remove it'}")
        kind = _plain_type(key)
        if (kind, type(value)) in ((float, int), (str, int)):
            recipe[key] = kind(value)
        elif kind is list:
            recipe[key] = [str(item) for item in value] if isinstance(value, list) else [str(value)]
        elif type(value) is not kind:
            raise UserError(f"--recipe {name}: {key} = {value!r} must be of type {kind.__name__}")
    return recipe
