"""metrics.jsonl: one line for each step that logged or validated."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from utils.files import write_durably


def drop_steps_after(run: Path, step: int) -> None:
    """A resumed run takes those steps again. A line that a crash cut short goes too."""
    path, kept = run / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            if json.loads(line)["step"] <= step:
                kept.append(line + b"\n")
    write_durably(path, kept)


def append_metrics(run: Path, step: int, scalars: Mapping[str, float | None]) -> None:
    """JSON has no NaN, so what is not finite becomes null."""
    record = {tag: value if value is not None and math.isfinite(value) else None for tag, value in scalars.items()}
    with open(run / "metrics.jsonl", "a") as file:
        file.write(json.dumps({"step": step, **record}) + "\n")
