"""The peak memory of tools.prepare for a set, and for one of ten times the images. Linux only."""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import markdown

IMAGES_A_CLASS = 20
# A process of its own, whose own peak and whose largest worker's peak are then known.
MEASURED = """
import resource, sys, torch
from benchmarks.measure import peak_mib
from tools.prepare import main
main(sys.argv[1:])
print(peak_mib([torch.device("cpu")]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def samples(count: int) -> Iterator[tuple[int, int, bytes]]:
    """JPEGs of a face crop's size. A number after each one's end keeps Parquet from storing them only once."""
    pixels = np.random.default_rng(0).integers(0, 256, (28, 28, 3), np.uint8)
    Image.fromarray(pixels).resize((112, 112)).save(jpeg := io.BytesIO(), "JPEG")
    return ((index, index // IMAGES_A_CLASS, jpeg.getvalue() + index.to_bytes(4)) for index in range(count))


def write_folders(root: Path, count: int) -> None:
    for index, label, encoded in samples(count):
        (root / str(label)).mkdir(exist_ok=True)
        (root / f"{label}/{index}.jpg").write_bytes(encoded)


def write_shards(root: Path, count: int) -> None:
    with tarfile.open(root / "0.tar", "w") as even, tarfile.open(root / "1.tar", "w") as odd:
        for index, label, encoded in samples(count):
            for name, content in ((f"{index}.jpg", encoded), (f"{index}.cls", b"%d" % label)):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                (odd if index % 2 else even).addfile(member, io.BytesIO(content))


def write_zip(root: Path, count: int) -> None:
    with zipfile.ZipFile(root / "0.zip", "w") as archive:
        for index, label, encoded in samples(count):
            archive.writestr(f"{label}/{index}.jpg", encoded)


def write_parquet(root: Path, count: int) -> None:
    import pyarrow.parquet

    rows = [{"image": {"bytes": encoded, "path": f"{i}.jpg"}, "label": label} for i, label, encoded in samples(count)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "0.parquet", compression="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=3000, help="of the smaller set")
    images, rows = parser.parse_args().images, []
    writers = {"folders": write_folders, "two shards": write_shards, "one zip": write_zip, "Parquet": write_parquet}
    for kind, write in writers.items():
        for count in (images, 10 * images):
            with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
                write(Path(source), count)
                command = [sys.executable, "-c", MEASURED, "--data_path", source, "--out", out, "--num_workers", "2"]
                main_peak, worker_peak = map(float, subprocess.check_output(command).split()[-2:])
                size = Path(out, "train.rec").stat().st_size / 2**20
            peaks = {"main process, MiB": main_peak, "largest worker, MiB": worker_peak}
            rows.append({"source": kind, "images": count, "train.rec, MiB": size} | peaks)
    print(markdown(rows))


if __name__ == "__main__":
    main()
