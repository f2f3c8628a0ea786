"""Recipes: TOML files of `flag = value` lines."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utils.errors import UserError

from .options import DEFAULTS, item_type, plain_type

RECIPES = Path(__file__).resolve().parents[2] / "recipes"


def read_recipe(name: str) -> dict[str, Any]:
    path = Path(name) if _is_file(name) else RECIPES / f"{name}.toml"
    try:
        lines = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        known = ", ".join(sorted(path.stem for path in RECIPES.glob("*.toml")))
        raise UserError(f"--recipe {name}: {error.strerror}; give a FILE.toml, or one of: {known}") from None
    except ValueError as error:
        raise UserError(f"--recipe {name} is not TOML in UTF-8 ({error}): write lines such as lr = 0.1") from None
    recipe = {}
    for key, value in lines.items():
        if key.startswith("no_") and isinstance(value, bool) and isinstance(DEFAULTS.get(key[3:]), bool):
            key, value = key[3:], not value
        if key not in DEFAULTS or key in ("recipe", "resume"):
            close = difflib.get_close_matches(key, DEFAULTS.keys() - {key}, 1)
            way_out = f"is {close[0]} meant?" if close else "remove it"
            raise UserError(f"--recipe {name}: a recipe can't set {key}; {way_out}")
        kind = plain_type(key)
        if (kind, type(value)) in ((float, int), (str, int)):
            value = kind(value)
        elif kind is list or (key == "data_path" and isinstance(value, list)):
            items = value if isinstance(value, list) else [value]
            if item_type(key) is float and not all(type(item) in (int, float) for item in items):
                raise UserError(f"--recipe {name}: {key} = {value!r} must be a list of numbers")
            value = list(map(item_type(key), items))
        elif type(value) is not kind:
            raise UserError(f"--recipe {name}: {key} = {value!r} must be of type {kind.__name__}")
        recipe[key] = value
    return recipe


def recipe_edits(
    name: str | None, recipe: Mapping[str, Any], saved: Mapping[str, Any], beneath: Mapping[str, Any]
) -> Mapping[str, Any]:
    """What to lay over a run's saved options: the lines that have been edited since the run read its recipe.

    A line that was deleted goes back to the default, or to its value in the recipe `beneath`.
    """
    if name is None or name != saved.get("recipe"):
        return recipe
    then = saved.get("recipe_values")
    if then is None:  # format 1 did not record them, and a recipe of ours may have changed with the release
        return recipe if _is_file(name) else {}
    edits = {key: value for key, value in recipe.items() if then.get(key) != value}
    if "loss" in edits:  # another loss drops the saved margin and scale, so the recipe's must count again
        edits |= {key: recipe[key] for key in ("margin", "scale", "loss_args") if key in recipe}
    return {key: beneath.get(key, DEFAULTS[key]) for key in then.keys() - recipe.keys()} | edits


def _is_file(name: str) -> bool:
    return name.lower().endswith(".toml")
