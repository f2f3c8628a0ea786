"""One table of several runs' first, best and last scores. Runs that differ only in their seed share a row."""

import json
import re
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from heads import MARGINS
from tools.comparing.runs import CONTENTS, Run, grouped, read_runs
from tools.outputs import require_output_file, write_outputs
from tools.spreadsheet import Row, as_text, csv_of
from utils.errors import UserError, run_script
from utils.messages import note
from utils.options import Parser

_DETAILS = re.compile(r"rank5|rank10|map_trapezoid|minp|accuracy_std|best_accuracy|(threshold|tar|tpir)_at_.*")
_OUR_TITLES = re.compile(rb"\bruns\b.*\bbest .*\blast ")


class Summary(NamedTuple):
    mean: float
    deviation: float | None  # the sample's, so one run has none


class Table(NamedTuple):
    options: dict[str, list[Any]]  # a value for each group, and last of all the number of its runs
    scores: dict[str, list[Summary | None]]  # None unless each of the group's runs has that score


def make_table(groups: list[list[Run]], wanted: Sequence[str] | None, ignored: Collection[str]) -> Table:
    options = _differences([group[0] for group in groups], ignored) | {"runs": list(map(len, groups))}
    scores = {}
    for name in _score_names([run for group in groups for run in group], wanted):
        if any(run.start for group in groups for run in group):
            scores[f"start {name}"] = [_summary([run.start.get(name) for run in group]) for group in groups]
        scores[f"best {name}"] = [_summary([run.best.get(name) for run in group]) for group in groups]
        scores[f"last {name}"] = [_summary([run.last.get(name) for run in group]) for group in groups]
    return Table(options, scores)


def _differences(runs: list[Run], ignored: Collection[str]) -> dict[str, list[Any]]:
    """CONTENTS are shown only if nothing else tells two rows apart, and the validation paths if their sets differ."""
    names = dict.fromkeys(name for run in runs for name in run.options if name not in ignored)
    columns = {name: [run.options.get(name) for run in runs] for name in names}
    columns = {name: values for name, values in columns.items() if any(value != values[0] for value in values)}
    for name in ("margin", "scale"):
        defaults = [getattr(MARGINS.get(run.options["loss"]), f"default_{name}", None) for run in runs]
        if "loss" in columns and columns.get(name) == defaults:  # it only follows the loss
            del columns[name]
    if all(run.scored_on == runs[0].scored_on for run in runs):
        columns.pop("val_path", None)
    for name in CONTENTS:
        others = {title: values for title, values in columns.items() if title != name}
        if len({json.dumps(row) for row in zip(*others.values(), strict=True)}) == len(runs):
            columns = others
    return columns


def _score_names(runs: list[Run], wanted: Sequence[str] | None) -> list[str]:
    """Those of several sets are called SET/SCORE, and a wanted SCORE stands for all of them."""
    known = list(dict.fromkeys(name for run in runs for name, value in run.last.items() if value is not None))
    chosen = []
    for each in (name.removeprefix("val/") for name in wanted or ()):
        found = [name for name in known if name == each or name.endswith(f"/{each}")]
        if not found:
            raise UserError(f"--scores {each}: no run has that score; choose from {', '.join(known)}")
        chosen += found
    if wanted:
        return chosen
    best_by = {(run.options["best_by"] or "").rpartition("/")[2] for run in runs}
    for name in known:
        set_name, slash, score = name.rpartition("/")
        has_a_main_score = any(f"{set_name}{slash}{each}" in known for each in ("map", "accuracy"))
        if score in best_by or (score == "tar_at_far_1e-4" and not has_a_main_score) or not _DETAILS.fullmatch(score):
            chosen.append(name)
    return chosen


def _summary(values: list[float | None]) -> Summary | None:
    numbers = [value for value in values if value is not None]
    if len(numbers) < len(values):
        return None
    return Summary(statistics.fmean(numbers), statistics.stdev(numbers) if len(numbers) > 1 else None)


def text_rows(table: Table) -> list[list[str]]:
    """The titles, and a row for each group."""
    columns = [[title, *map(_option_text, values)] for title, values in table.options.items()]
    columns += [[title, *map(_score_text, summaries)] for title, summaries in table.scores.items()]
    return [[_printable(cell) for cell in row] for row in zip(*columns, strict=True)]


def aligned(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def markdown(table: Table) -> str:
    """An underscore inside a word means nothing there, so only others are escaped."""
    special = re.compile(r"[\\`*\[\]<>|&~$]|\b_|_\b")
    titles, *rows = aligned([[special.sub(r"\\\g<0>", cell) for cell in row] for row in text_rows(table)])
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["-" * len(title) for title in titles], *rows))


def csv_rows(table: Table) -> list[Row]:
    """With all digits, and each deviation in a column of its own."""
    columns: list[list[Any]] = []
    for title, values in table.options.items():
        columns.append([title, *(value if type(value) in (int, float) else _option_text(value) for value in values)])
    for title, summaries in table.scores.items():
        columns.append([title, *(each.mean if each else "" for each in summaries)])
        columns.append([f"{title} std", *(each.deviation if each else None for each in summaries)])
    return [["" if cell is None else as_text(cell) for cell in row] for row in zip(*columns, strict=True)]


def _option_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "" if value is None else str(value)


def _score_text(summary: Summary | None) -> str:
    if summary is None:
        return ""
    return f"{summary.mean:.4f}" if summary.deviation is None else f"{summary.mean:.4f} ± {summary.deviation:.4f}"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def require_output(out: Path, runs: Sequence[Path]) -> None:
    """It replaces an earlier comparison, but neither a set's table nor anyone's notes."""
    if out.suffix.lower() not in (".md", ".csv"):
        raise UserError(f"--out {out}: end the name in .md for Markdown, or in .csv")
    require_output_file("--out", out, [run for run in runs if run.is_dir()])
    if out.is_file() and (lines := out.read_bytes().strip().splitlines()):
        first, *others = lines
        has_prose = out.suffix.lower() == ".md" and not all(line.startswith(b"|") for line in others)
        if has_prose or not _OUR_TITLES.search(first):
            raise UserError(f"--out {out} holds something other than a comparison: name another file")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="the runs' folders, such as runs/*")
    add("--scores", nargs="+", action="extend", metavar="NAME", help="such as map rank5 (default: the main ones)")
    add("--ignore", nargs="+", action="extend", default=[], metavar="OPTION", help="average runs that differ in these")
    add("--out", type=Path, metavar="FILE", help="also write the table, as FILE.md or FILE.csv")
    args = parser.parse(argv)
    if args.out:
        require_output(args.out, args.runs)

    runs = read_runs(args.runs)
    if unknown := set(args.ignore) - {name for run in runs for name in run.options}:
        raise UserError(f"--ignore {min(unknown)}: no run is told apart by that; name it as the table's title does")
    table = make_table(grouped(runs, args.ignore), args.scores, args.ignore)
    for name in (name for name in CONTENTS if name in table.options):
        note(f"some runs differ only in their {name}; if that change does not matter, --ignore {name} averages them")
    print(*("  ".join(row).rstrip() for row in aligned(text_rows(table))), sep="\n")
    if args.out:
        content = markdown(table).encode() if args.out.suffix.lower() == ".md" else csv_of(csv_rows(table))
        write_outputs({args.out: content})


if __name__ == "__main__":
    run_script(main)
