"""How long train.py takes to reach its first step on a large set whose index is cached."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from data.formats.recordio import image_record

from .data_path import CPU, seconds
from .measure import hardware, markdown

ROOT = Path(__file__).resolve().parents[1]
UNTIL_THE_FIRST_STEP = "import os, train; train.Trainer.train_step = lambda *_: os._exit(0); train.main()"
SMALL = "--gpus", "cpu", "--backbone", "tiny", "--image_size", "16", "--feature_dim", "128", "--num_workers", "0"
CASES = "", "--hold_out 50", "--resume RUN", "--pretrained RUN --hold_out 50", "--pretrained RUN --keep_centers"


def write_set(rec: Path, count: int) -> None:
    """Each image is one pixel of its own colour, and each identity has 50."""
    with open(rec, "wb") as file:
        for index in range(count):
            file.write(image_record(index, index // 50, b"P6 1 1 255\n" + index.to_bytes(3, "big")))
    time.sleep(2)  # an index is not cached while its files may still be changing


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--images", type=int, default=10_000_000, help="at most 16 million")
    parser.add_argument("--repeats", type=int, default=3, help="of which the median counts")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["XDG_CACHE_HOME"] = Path(name), name
        write_set(folder / "train.rec", args.images)
        common = "--data_path", folder / "train.rec", *SMALL
        # This fills the cache, and saves a run to start from.
        python("train.py", *common, "--hold_out", 50, "--max_steps", 0, "--out_dir", folder / "run")

        def start_up(flags: str) -> float:
            shutil.rmtree(folder / "new", ignore_errors=True)
            given = [folder / "run" if flag == "RUN" else flag for flag in flags.split()]
            place = ["--max_steps", 1] if "--resume" in flags else ["--out_dir", folder / "new"]
            return seconds(lambda: python("-c", UNTIL_THE_FIRST_STEP, *common, *given, *place))

        for flags in CASES:
            rows.append({"flags": flags, "s": median(start_up(flags) for _ in range(args.repeats))})
    print(hardware(CPU), markdown(rows), sep="\n\n")


if __name__ == "__main__":
    main()
