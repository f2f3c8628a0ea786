"""Making data, running the scripts and reading a run back."""

import errno
import io
import json
import multiprocessing
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partialmethod
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import evaluate
import train
from data import BatchSampler, Order
from data.builtin import DrawnImages
from heads import MARGINS, LossScale
from models import BACKBONES, Backbone
from utils.checkpoint.run_folder import checkpoint_path, checkpoint_steps
from utils.checkpoint.storage import Checkpoint
from utils.errors import UserError, run_script

ROOT = Path(__file__).resolve().parents[1]
VGPU = ROOT / "tests" / "vgpu" / "vgpu"
PROCESSES = multiprocessing.get_context("forkserver")  # imports torch once for many runs
PROCESSES.set_forkserver_preload(["helpers", "torch._dynamo", "torch.utils.tensorboard"])


def write_identities(root, identities, images_each):
    images = DrawnImages(identities, images_each)
    for index in range(len(images)):
        folder = root / f"person{index // images_each:02}"
        folder.mkdir(parents=True, exist_ok=True)
        images.load(index).save(folder / f"{index % images_each}.png")


def write_specks(root):
    """The data of the stored runs that have some. These bytes depend on no library."""
    for identity in range(9):
        (root / f"person{identity}").mkdir(parents=True)
        for view in range(4):
            pixels = bytes((i * i * (identity + 3) + 17 * identity) % 191 + i * (view + 1) % 64 for i in range(192))
            (root / f"person{identity}/{view}.ppm").write_bytes(b"P6 8 8 255\n" + pixels)
    return root


def write_muddled_specks(root):
    """Sets with all that release 7f03c7e read otherwise. Its run in stored/format-3-muddled was trained on them."""
    people = write_specks(root / "people")
    for number, name in enumerate(["one/Ada", "one/ada", "one/#recycle", "one/N1", "two/N1", "two/bob"]):
        shutil.copytree(people / f"person{number}", root / name)
    (root / "one/eve").mkdir()
    (root / "one/eve/0.avif").touch()
    rows = []
    for view, part in enumerate(["train", "train", "test", "test"]):
        for number, species in ((6, "cat"), (7, "dog")):
            (root / part).mkdir(exist_ok=True)
            shutil.copy(people / f"person{number}/{view}.ppm", root / part / f"{number}{view}.ppm")
            rows.append(f"{part}/{number}{view}.ppm,1,{species}")
    (root / "animals.csv").write_text("\n".join(["path,label,species", *rows]))
    (root / "lines.txt").write_text("".join(f"people/person8/{view}.ppm {view // 2}\n" for view in range(4)))
    return [root / name for name in ("one", "two", "animals.csv", "lines.txt")]


def speck(feature_dim, image_size):
    """The stored runs' backbone, small enough to commit."""
    body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, feature_dim))
    return Backbone(body, nn.BatchNorm1d(feature_dim))


def picture(width, height):
    """Colours with detail at two scales."""
    coarse, fine = (np.random.default_rng(n).integers(256, size=(n, n, 3), dtype=np.uint8) for n in (5, 40))
    return Image.blend(*(Image.fromarray(each).resize((width, height)) for each in (coarse, fine)), 0.3)


def jpeg(image, **settings):
    image.save(file := io.BytesIO(), "JPEG", **settings)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def default_order(labels, batch_size, seed, images_per_identity=0):
    return Order(BatchSampler(labels, batch_size, seed, images_per_identity), len(labels), batch_size, seed)


def small_run(faces, out_dir):
    return [
        *("--data_path", faces / "train", "--out_dir", out_dir, "--gpus", "cpu,cpu", "--num_workers", 0),
        *("--backbone", "tiny", "--image_size", 16, "--feature_dim", 16, "--am", "--lr", 0.01),
        *("--batch_size", 12, "--num_epochs", 2, "--log_every", 1),
    ]


def small_vit():
    return ["--backbone", "timm:test_vit", "--backbone_args", "depth=2", "--image_size", 32, "--pretrained", "none"]


def call(script, *flags):
    """A script's main, in this process."""
    script.main(flags)


def run_train(*flags, trainer=train.Trainer):
    return train.main(flags, trainer=trainer)


def scores_of(model, *flags):
    """As evaluate.py writes them."""
    with tempfile.TemporaryDirectory() as folder:
        call(evaluate, "--checkpoint", model, "--num_workers", 0, "--json", f"{folder}/scores.json", *flags)
        return json.loads(Path(folder, "scores.json").read_text())


def run_example(name, *flags):
    """As python -m examples.NAME does, but in this process. What it registers is forgotten afterwards."""
    with patch.dict(MARGINS), patch.dict(BACKBONES), patch.object(sys, "argv", [name, *map(str, flags)]):
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


def python(*arguments, prefix=(), status=0, **settings):
    """Another process's output, standard and error together."""
    command = [str(part) for part in (*prefix, sys.executable, *arguments)]
    settings = {"cwd": ROOT, "timeout": 560, **settings}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **settings)
    assert status in (None, done.returncode), done.stdout[-6000:]
    return done.stdout


def skip_pictures_and_git(monkeypatch):
    """TensorBoard's pictures, and git's record of the code, take half of a small run's time."""
    for picture in ("batch", "matches", "curves", "projector"):
        monkeypatch.setattr(f"utils.training.board.Board.{picture}", lambda *_: None)
    monkeypatch.setattr("utils.training.origin._git", lambda *_: b"")


def as_a_job(flags, environment, log):
    """The first of `flags` may be a function to call in place of `run_train`."""
    os.setpgrp()
    skip_pictures_and_git(pytest.MonkeyPatch())
    os.environ.update({name: str(value) for name, value in environment.items()})
    multiprocessing.set_start_method("fork", force=True)
    with open(log, "a", buffering=1) as sys.stderr:
        try:
            run_script(lambda: flags[0](*flags[1:]) if callable(flags[0]) else run_train(*flags))
        except SystemExit as stop:
            print(stop.code, file=sys.stderr)
            os._exit(stop.code if isinstance(stop.code, int) else 1)


def vgpu(*options):
    """The prefix that runs a command on virtual GPUs, or a skip that says why it can't."""
    if sys.platform != "linux" or not shutil.which("gcc") or not (torch.version.cuda or "").startswith("13"):
        pytest.skip("virtual GPUs need Linux, gcc and a CUDA 13 build of torch")
    return (sys.executable, VGPU, *options)


@contextmanager
def refused(pattern):
    """An error of the kind that the scripts print as one line."""
    with pytest.raises(UserError, match=pattern) as caught:
        yield
    assert "\n" not in str(caught.value)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def metrics(run):
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def series(run, tag="train/loss"):
    return [line[tag] for line in metrics(run) if tag in line]


def saved(run, step=None):
    """A checkpoint's tensors by their path of keys, such as "backbone/neck.bias", with each head's pieces joined."""
    checkpoint = Checkpoint(checkpoint_path(run, checkpoint_steps(run)[-1] if step is None else step))
    training = checkpoint.read("training.pt")
    states = {name: checkpoint.read(f"{name}.pt") for name in ("backbone", "ema") if name in training}
    for name in training:
        rows = checkpoint.pieces(name)
        if pieces := [checkpoint.read(file) for file in sorted(rows, key=lambda file: rows[file].start)]:
            states[name] = {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}
    return dict(tensors_in(states | {"training": training}))


def tensors_in(state, prefix=""):
    for key, value in state.items():
        if isinstance(value, dict):
            yield from tensors_in(value, f"{prefix}{key}/")
        elif isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value


def part(tensors, prefix):
    found = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    assert found
    return found


def assert_same_change(actual, expected, start, tolerance):
    """Each tensor's error must be small beside how far training has moved it."""
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        change = (tensor.double() - start[key].double()).norm()
        rounding = 1e-6 * tensor.double().norm()
        assert (actual[key].double() - tensor.double()).norm() <= tolerance * change + rounding, key


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def after_each_step(monkeypatch, observe):
    """Calls observe(step, trainer) when a step's update is done."""
    train_step = train.Trainer.train_step

    def observed(trainer, batch):
        train_step(trainer, batch)
        observe(trainer.step, trainer)

    monkeypatch.setattr(train.Trainer, "train_step", observed)


def start_loss_scale_at(monkeypatch, initial):
    monkeypatch.setattr(LossScale, "__init__", partialmethod(LossScale.__init__, initial=initial))


def fill_the_disk_under(monkeypatch, name):
    """From now on, a file with that in its name can't be opened for writing."""
    real_open = open

    def guarded(file, mode="r", *arguments, **settings):
        if name in os.path.basename(str(file)) and set(mode) & set("wa+"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_open(file, mode, *arguments, **settings)

    monkeypatch.setattr("builtins.open", guarded)


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for children in lists for child in children.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except OSError:
        return False


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def examples(page):
    """The Python blocks of a docs page."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fork(destination):
    """A copy of the source, to modify or to build from."""
    shutil.copytree(
        ROOT, destination, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    return destination
