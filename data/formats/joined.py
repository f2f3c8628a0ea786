"""A packed set or an audit's list that was made from several sets keeps their names in NAME.shardhead.json."""

import json
from pathlib import Path

from utils.errors import UserError


def manifest_of(file: Path) -> Path:
    return file.with_suffix(".shardhead.json")


def joined_set_names(file: Path) -> list[str]:
    """The `Labelled.set_names` that are stored beside a table or a .rec, if any."""
    try:
        return list(map(str, json.loads(manifest_of(file).read_bytes()).get("sets", [])))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(f"{manifest_of(file)} can't be read ({error}): copy it again") from None
