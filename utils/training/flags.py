"""From the command line to Options. They come from these sources, and a later one overrides an earlier one:

1. the defaults, which recipes/builtin.toml changes if no data is named, and then a trainer's own;
2. the options that a resumed run has saved;
3. the lines of --recipe, which is a TOML file of `flag = value` lines, unless that run has applied them already;
4. the flags.
"""

import argparse
import difflib
import os
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from models.backbones.from_timm import with_hub_config
from utils.checkpoint.run_folder import checkpoint_steps, read_options, require_nothing_to_lose
from utils.checkpoint.trained import stored_backbone
from utils.errors import UserError
from utils.messages import note
from utils.options import BACKBONE, DEFAULTS, GROUPS, LastOneWins, Options, Parser, list_of_paths, merge_backbone_args
from utils.outputs import RUN_FILES, record_in, require_output_folder
from utils.user_code import add_code_flag, import_code

from .fields import Flag, flags_of, require_choices

_FOR_ONE_START = ("profile", "rebuild_index")  # a resumed run does not repeat them
_NOT_FLAGS = ("recipe_values", "lenient_reading")  # but a resumed run keeps them
_OF_THE_LOSS = ("margin", "margin_by_size", "scale", "loss_args")
_SHORTHANDS = {"loss": "am", "precision": "fp16"}
_METAVARS = {
    "data_path": "DATA", "val_path": "SET", "out_dir": "RUN", "resume": "RUN", "gpus": "LIST",
    "image_size": "HxW", "pretrained": "SOURCE", "loss_args": "K=V", "lr_drops": "EPOCH",
    "best_by": "SCORE", "backbone_args": "K=V",
}  # fmt: skip

RECIPES = Path(__file__).resolve().parents[2] / "recipes"


def parse_options(argv: Sequence[str] | None = None, kind: type[Options] = Options) -> Options:
    """In the result `resume` is None for a new run, and equals `out_dir` for one that continues."""
    known = flags_of(kind)
    flags = vars(_parser(known).parse(argv))
    import_code(flags.pop("code", None))
    if len(flags.get("data_path", ())) == 1:  # it is a list only for several sets
        flags["data_path"] = flags["data_path"][0]
    run = _run_to_continue(flags)
    record = read_options(run) if run else {}
    saved = {name: value for name, value in record.items() if name in known or name in _NOT_FLAGS}
    if run and (saved["max_steps"] or 0) <= checkpoint_steps(run)[-1]:
        saved["max_steps"] = None  # that stop has been reached
    for name in _FOR_ONE_START:
        saved.pop(name, None)
    if run and set(map(os.path.abspath, flags.get("val_path", []))) - set(saved["val_path"]):  # other sets than then
        saved["allow_overlap"] = False
        saved["lenient_reading"] = [flag for flag in saved["lenient_reading"] if flag != "val_path"]

    recipe = read_recipe(flags["recipe"], known) if "recipe" in flags else {}
    own = {name: each.default for name, each in known.items() if each.is_own}
    has_data = any(source.get("data_path") for source in (own, saved, recipe, flags))
    builtin = {} if has_data else read_recipe("builtin", known)
    if "recipe" in flags:
        flags["recipe_values"] = recipe
        if flags["recipe"] == saved.get("recipe"):
            recipe = _edited_lines(saved["recipe_values"], recipe, DEFAULTS | builtin | own)
    given_args = flags.pop("backbone_args", [])
    values = _merged(builtin, own, saved, recipe, flags)

    values["resume"] = str(run) if run else None
    if run:
        values["out_dir"] = str(run)
    elif values.get("out_dir"):
        _require_free(Path(values["out_dir"]), values, may_restart=flags.get("resume") == "auto")
    values["backbone_args"] = _all_backbone_args(values, given_args)
    if values.get("data_path"):  # a resume may start in another folder
        paths = [os.path.abspath(path) for path in list_of_paths(values["data_path"])]
        values["data_path"] = paths if len(paths) > 1 else paths[0]
    values["val_path"] = [os.path.abspath(path) for path in values.get("val_path", [])]
    options = kind(**values, flags=list(map(str, sys.argv[1:] if argv is None else argv)))
    require_choices(options, known)
    if run and saved.get("hold_out") and options.hold_out not in (0, saved["hold_out"]):
        cause = f"a resumed run keeps the {saved['hold_out']:,} identities that it holds out"
        raise UserError(f"--hold_out {options.hold_out}: {cause}; drop the flag, or start anew with --pretrained {run}")
    if run:
        _print_changes(record, options, known)
    return options


def _merged(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """A source that sets an option also resets those which went with its earlier value."""
    values: dict[str, Any] = {}
    for source in sources:
        if "loss" in values and source.get("loss", values["loss"]) != values["loss"]:
            values |= {name: DEFAULTS[name] for name in _OF_THE_LOSS}
        for alternatives in (("margin", "margin_by_size"), ("warmup_steps", "warmup_epochs")):
            if source.keys() & alternatives:
                values |= {name: DEFAULTS[name] for name in alternatives}
        if source.get("schedule", "multistep") != "multistep":
            values["lr_drops"] = []
        if source.get("compile"):
            values["compile_head"] = True
        values |= source
    return values


def _edited_lines(
    then: Mapping[str, Any] | None, now: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The lines of a recipe that have changed since a run read it. A deleted line has its value in `defaults`."""
    then = now if then is None else then
    has_new_loss = now.get("loss") != then.get("loss")  # which resets its settings, so their lines count again
    edits = {key: now[key] for key in now if then.get(key) != now[key] or (has_new_loss and key in _OF_THE_LOSS)}
    return {key: defaults[key] for key in (then.keys() - now.keys()) & defaults.keys()} | edits


def _all_backbone_args(values: Mapping[str, Any], given: list[str]) -> list[str]:
    """The command line's settings add to the recipe's, and both to those that the pretrained weights belong to."""
    earlier = values.get("backbone_args", [])
    stored = None if values["resume"] else stored_backbone(values.get("pretrained") or "")
    backbone = values.get("backbone", DEFAULTS["backbone"])
    if stored and stored.name == backbone:
        earlier = merge_backbone_args(stored.args, earlier)
    names = [text.partition("=")[0] for text in earlier]
    for text in given:
        name, _, value = text.partition("=")
        if value.lower() == "none" and name not in names:
            raise UserError(f"--backbone_args {text} drops nothing: remove it, or name one of the settings {names}")
    args = merge_backbone_args(earlier, given)
    return args if values["resume"] else with_hub_config(backbone, args)


def _require_free(run: Path, values: Mapping[str, Any], may_restart: bool) -> None:
    require_nothing_to_lose(run, may_restart)
    inputs = [*list_of_paths(values.get("data_path")), *values.get("val_path", []), values.get("pretrained")]
    is_a_run = {"format_version", "num_images"} <= record_in(run / "run.json").keys()
    require_output_folder("--out_dir", run, inputs, RUN_FILES, is_ours=is_a_run)


def _print_changes(saved: Mapping[str, Any], options: Options, known: Mapping[str, Flag]) -> None:
    for name, option in known.items():
        was, now = saved.get(name, option.default), getattr(options, name)
        is_only_resolved = name == "num_classes" and now <= was  # the run recorded the data's number
        if was != now and not is_only_resolved and name not in ("resume", "out_dir", *_FOR_ONE_START):
            print(
                f"changed:    --{name} is now {'its default' if now is None else now}, and was {was} in the saved run"
            )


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
        note(f"a resumed run continues in its own folder, {resume}, and not in --out_dir {out_dir}")
    return Path(resume)


def _parser(known: Mapping[str, Flag]) -> Parser:
    parser = Parser(
        "Train an embedding with a head that is sharded over GPUs.",
        usage="%(prog)s [--gpus 0,1,2,3] [--data_path DATA] [--val_path SET] [--recipe NAME] [more flags]",
        epilog="Without --data_path, recipes/builtin.toml changes these defaults. --no_NAME turns a switch off.",
        argument_default=argparse.SUPPRESS,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=30),
    )
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    for name, option in known.items():
        kind, group, help = option.kind, groups[option.group], _help(option)
        if kind is bool:
            group.add_argument(f"--{name}", action="store_true", help=help)
            group.add_argument(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
        else:
            reading: dict[str, Any] = {"metavar": _METAVARS.get(name) or {int: "N", float: "X"}.get(kind, "NAME")}
            if option.is_list:
                reading |= {"nargs": "+", "action": "extend"}
            if name == "data_path":
                reading |= {"nargs": "+", "action": LastOneWins}
            if name == "margin_by_size":
                reading = {"nargs": 2, "metavar": ("LOW", "HIGH")}
            if name in ("mean", "std"):
                reading = {"nargs": 3, "metavar": ("R", "G", "B")}
            group.add_argument(f"--{name}", type=kind, help=help, **reading)
        if name in _SHORTHANDS:
            value = _SHORTHANDS[name]
            group.add_argument(
                f"--{value}", dest=name, action="store_const", const=value, help=f"short for --{name} {value}"
            )
    add_code_flag(groups[BACKBONE])  # it is no option, because a resumed run must not import what its run.json names
    return parser


def _help(option: Flag) -> str:
    default = option.default
    choices = f": {', '.join(map(str, option.choices))}" if option.choices else ""
    if isinstance(default, bool):
        default = "on" if default else "off"
    help = option.help + choices + ("" if default in (None, []) else f" (default: {default})")
    return help.lstrip(": ").replace("%", "%%")


def read_recipe(name: str, known: Mapping[str, Flag]) -> dict[str, Any]:
    path = Path(name) if name.lower().endswith(".toml") else RECIPES / f"{name}.toml"
    try:
        lines = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        ours = ", ".join(sorted(path.stem for path in RECIPES.glob("*.toml")))
        raise UserError(f"--recipe {name}: {error.strerror}; give a FILE.toml, or one of: {ours}") from None
    except ValueError as error:
        raise UserError(f"--recipe {name} is not TOML in UTF-8 ({error}): write lines such as lr = 0.1") from None
    recipe = {}
    for key, value in lines.items():
        if key.startswith("no_") and isinstance(value, bool) and key[3:] in known and known[key[3:]].kind is bool:
            key, value = key[3:], not value
        if key not in known or key in ("recipe", "resume"):
            close = difflib.get_close_matches(key, known.keys() - {key}, 1)
            way_out = f"is {close[0]} meant?" if close else "remove it"
            raise UserError(f"--recipe {name}: a recipe can't set {key}; {way_out}")
        kind = known[key].kind
        if known[key].is_list or (key == "data_path" and isinstance(value, list)):
            items = value if isinstance(value, list) else [value]
            if kind is not str and not all(type(item) in (int, kind) for item in items):
                numbers = "whole numbers" if kind is int else "numbers"
                raise UserError(f"--recipe {name}: {key} = {value!r} must be a list of {numbers}")
            value = list(map(kind, items))
        elif (kind, type(value)) in ((float, int), (str, int)):
            value = kind(value)
        elif type(value) is not kind:
            raise UserError(f"--recipe {name}: {key} = {value!r} must be of type {kind.__name__}")
        recipe[key] = value
    return recipe
