"""metrics.jsonl: one line for each step that logged or validated."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from utils.files import write_durably

_LONGEST_LINE = 2**16


def drop_steps_after(run: Path, step: int) -> None:
    """A resumed run takes those steps again. A line that a crash cut short goes too."""
    path, kept = run / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            if json.loads(line)["step"] <= step:
                kept.append(line + b"\n")
    write_durably(path, kept)


def append_metrics(run: Path, step: int, scalars: Mapping[str, float | None]) -> None:
    """They join the last line if that is the same step's. JSON has no NaN, so what is not finite becomes null."""
    record = {tag: value if value is not None and math.isfinite(value) else None for tag, value in scalars.items()}
    with open(run / "metrics.jsonl", "r+b") as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(0, end - _LONGEST_LINE))
        last = b"".join(file.read().splitlines(keepends=True)[-1:])
        if last.startswith(b'{"step": %d,' % step):
            line = json.dumps(json.loads(last) | record).encode().ljust(len(last) - 1) + b"\n"
            file.write(b" " * (len(line) - len(last)))  # a full disk must fail here, before the old line is touched
            file.flush()
            file.seek(end - len(last))
            file.write(line)
        else:
            file.write(json.dumps({"step": step, **record}).encode() + b"\n")
