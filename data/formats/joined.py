"""A packed set or an audit's list that was made from several sets keeps their names in NAME.shardhead.json."""

import json
from pathlib import Path
from typing import Any

from utils.errors import UserError


def manifest_of(file: Path) -> Path:
    return file.with_suffix(".shardhead.json")


def stored_facts(file: Path) -> dict[str, Any]:
    """What is stored beside a table or a .rec, if anything. Its "sets" are the `Labelled.set_names`."""
    try:
        return dict(json.loads(manifest_of(file).read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{manifest_of(file)} can't be read ({error}): copy it again") from None
