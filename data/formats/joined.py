"""A packed set or an audit's list that was made from several sets keeps their names in NAME.shardhead.json."""

import json
from pathlib import Path
from typing import Any

from utils.errors import UserError


def manifest_of(file: Path) -> Path:
    return file.with_suffix(".shardhead.json")


def joined_set_names(file: Path) -> list[str]:
    """The `Labelled.set_names` that are stored beside a table or a .rec, if any."""
    return list(map(str, stored_facts(file).get("sets", [])))


def stored_facts(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(manifest_of(file).read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{manifest_of(file)} can't be read ({error}): copy it again") from None
