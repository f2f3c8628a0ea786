"""The flags that a class of Options declares: ours, and those that a trainer adds in a subclass."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from utils.errors import UserError
from utils.options import OWN, Options

_NO_FLAGS = ("recipe_values", "lenient_reading", "flags")
_OTHER_FLAGS = ("help", "code", "am", "fp16")
_IN_RUN_JSON = ("format_version", "num_images", "trainer", "has_saved", "starts")


class Flag(NamedTuple):
    kind: type  # bool, int, float or str; of a list, that of its items
    is_list: bool
    default: Any
    group: str
    help: str
    choices: Any
    is_own: bool  # a subclass has added it, or has given it another default


def flags_of(options: type[Options]) -> dict[str, Flag]:
    """By name. One of ours that a subclass gives another default keeps its help."""
    _require_only_fields(options)
    hints, ours, flags = get_type_hints(options), Options.__dataclass_fields__, {}
    for option in (option for option in fields(options) if option.name not in _NO_FLAGS):
        name = option.name
        default = option.default if option.default_factory is MISSING else option.default_factory()
        hint, is_list = _plain_type(hints[name])
        choices = get_args(hint) if get_origin(hint) is Literal else None
        kind = type(choices[0]) if choices else hint
        if kind not in (bool, int, float, str) or (is_list and kind is bool) or default is MISSING:
            way_out = "give it a default, and make it a bool, int, float, str or Literal, or a list of numbers or text"
            raise UserError(f"{options.__qualname__}.{name} can't be a flag: {way_out}")
        about = {"group": OWN, "help": "", "choices": choices, **ours.get(name, option).metadata, **option.metadata}
        is_own = option is not ours.get(name)
        flags[name] = Flag(kind, is_list, default, about["group"], about["help"], about["choices"], is_own)
    return flags


def require_choices(options: Options, known: Mapping[str, Flag]) -> None:
    for name, flag in known.items():
        value = getattr(options, name)
        for each in value if isinstance(value, list) else [value]:
            if flag.choices and each is not None and each not in flag.choices:
                raise UserError(f"--{name} {each}: choose from {', '.join(map(str, flag.choices))}")


def _plain_type(hint: Any) -> tuple[Any, bool]:
    """int for `int | None` and for `list[int]`; and whether it is such a list."""
    if get_origin(hint) in (UnionType, Union):
        hint = next(each for each in get_args(hint) if each is not NoneType)
    return (get_args(hint)[0], True) if get_origin(hint) is list else (hint, False)


def _require_only_fields(options: type[Options]) -> None:
    """Python would take any other value for a constant of the class, which no flag sets and no run records."""
    for subclass in options.__mro__[: options.__mro__.index(Options)]:
        annotated = subclass.__annotations__
        for name in annotated:
            if name in _NO_FLAGS + _OTHER_FLAGS + _IN_RUN_JSON or isinstance(getattr(Options, name, None), property):
                raise UserError(f"{subclass.__qualname__}.{name}: that name is taken, so choose another")
        for name, value in vars(subclass).items():
            is_a_value = not (name.startswith("_") or callable(value) or hasattr(value, "__get__"))
            if is_a_value and not (name in annotated and "__dataclass_fields__" in vars(subclass)):
                way_out = f"give it a type, as in {name}: float = 0.1, and put @dataclass(frozen=True) above the class"
                raise UserError(f"{subclass.__qualname__}.{name} is no flag: {way_out}")
