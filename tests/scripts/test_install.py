"""The wheel, installed outside the checkout; and heads/ on its own."""

import os
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
from helpers import ROOT, call, fork, python, series

import embed

INSTALL = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target")
THEIR_PROGRAM = """
import multiprocessing, pkgutil, sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch.distributed.nn  # which on torch 2.9 adds a folder of its own to sys.path
from torch import nn

path = list(sys.path)
import data, models, utils
import shardhead
from shardhead.embed import load_model
from shardhead.identify import Gallery
from shardhead.train import Trainer, main


class Mine(Trainer):
    def build(self):
        super().build()
        self.extra = self.add("extra", nn.Linear(16, 1))

    def compute_loss(self, features, batch):
        self.scalars["train/extra"] = extra = self.extra(features).square().mean()
        return super().compute_loss(features, batch) + extra


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    main(sys.argv[3:], trainer=Mine)
    images = sorted(Path(sys.argv[2]).glob("*/*"))
    np.save("vectors.npy", load_model(sys.argv[1], gpus="cpu", batch_size=8, num_workers=1).embed(images))
    gallery = Gallery(load_model(sys.argv[1], gpus="cpu"))
    gallery.add(images[:8], [path.parent.name for path in images[:8]])
    gallery.threshold = 0.0
    assert gallery.identify(images[5:6])[0].name == "person01"
    for module in pkgutil.walk_packages(shardhead.__path__, "shardhead."):
        import_module(module.name)
    assert sys.path == path
    assert data.OWNER == models.OWNER == sys.modules["utils"].OWNER == "theirs"
    assert not {"heads", "train", "embed", "identify", "tools"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = fork(tmp_path_factory.mktemp("wheel") / "source")
    (source / "build/lib/shardhead").mkdir(parents=True)
    (source / "build/lib/shardhead/deleted_since.py").touch()
    python("-m", "build", "--wheel", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def their_project(tmp_path, package, modules):
    """Installs the package, and gives the settings for a process in a project with those modules of its own."""
    python(*INSTALL, tmp_path / "site", package)
    theirs = tmp_path / "their project"
    for name, source in modules.items():
        (theirs / name).parent.mkdir(parents=True, exist_ok=True)
        (theirs / name).write_text(source)
    return {"cwd": theirs, "env": os.environ | {"PYTHONPATH": f"{theirs}{os.pathsep}{tmp_path / 'site'}"}}


def test_the_wheel_installs_one_name_and_trains_anywhere(wheel, flags, faces, tmp_path):
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"shardhead"}
    folders = ("data", "heads", "models", "recipes", "tools", "utils")
    files = [path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob("*")]
    wanted = {f"shardhead/{path}" for path in files if path.suffix in (".py", ".toml")}
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())
    assert not {"shardhead/deleted_since.py", "shardhead/setup.py"} & set(zipfile.ZipFile(wheel).namelist())

    names = ("utils.py", "models.py", "tools.py", "data/__init__.py", "shardhead/train.py")  # the last is a clone's
    settings = their_project(tmp_path, wheel, dict.fromkeys(names, "raise ImportError('the wrong module')"))
    command = tmp_path / "site/bin/shardhead"
    python(
        command,
        "train",
        *flags,
        "--recipe",
        "omniglot",
        "--num_workers",
        1,
        "--worker_start",
        "spawn",
        "--max_steps",
        2,
        **settings,
    )
    assert len(series(tmp_path / "run")) == 2
    assert "usage: shardhead train|evaluate|embed|identify|export|prepare|audit|cluster|compare" in python(
        command, "nope", status=1, **settings
    )
    assert "usage: shardhead prepare" in python(command, "prepare", "--help", **settings)
    spawning = "import multiprocessing as m, shardhead.tools.command as c; m.set_start_method('spawn'); c.main()"
    packing = ["--data_path", faces / "val", "--out", "packed", "--num_workers", 1]
    assert "packed 20 images of 5 classes" in python("-c", spawning, "prepare", *packing, **settings)
    auditing = ["--checkpoint", tmp_path / "run", "--out", "audit", "--gpus", "cpu", "--num_workers", 1]
    assert "audited 96 images of 12 classes" in python("-c", spawning, "audit", *auditing, **settings)
    search = ["--gallery", faces / "val", "--query", faces / "val", "--threshold", 0.5, "--out", "results"]
    assert "20 of 20 get a name" in python(command, "identify", *auditing[:2], *search, **settings)
    pile = ["--data_path", faces / "val", "--val_path", faces / "val", "--shared_names", "apart", "--out", "groups"]
    assert "individuals: likely from" in python(command, "cluster", *auditing[:2], *pile, **settings)
    python("-c", "from shardhead.heads import ShardedHead; ShardedHead(4, 9, ['cpu'])", **settings)


def test_it_installs_from_git(wheel, tmp_path):
    clone = fork(tmp_path / "clone")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        subprocess.run(["git", *command.split()], cwd=clone, check=True, capture_output=True)
    python(*INSTALL, tmp_path / "site", f"git+{clone.as_uri()}")
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if name.startswith("shardhead/")):
            assert (tmp_path / "site" / name).read_bytes() == archive.read(name)


def test_a_program_subclasses_the_trainer_and_loads_its_model(wheel, flags, faces, tmp_path):
    own = dict.fromkeys(("utils.py", "data/__init__.py", "models/__init__.py"), "OWNER = 'theirs'")
    settings = their_project(tmp_path, wheel, own | {"program.py": THEIR_PROGRAM})
    run = tmp_path / "run"
    python("program.py", run, faces / "val", *flags, "--num_workers", 1, **settings)
    assert sum(series(run, "train/extra")[-4:]) < sum(series(run, "train/extra")[:4])
    assert sum(series(run)[-4:]) < sum(series(run)[:4])

    out = tmp_path / "e.npz"
    call(embed, "--checkpoint", run, "--data_path", faces / "val", "--out", out, "--gpus", "cpu", "--batch_size", 8)
    np.testing.assert_array_equal(np.load(settings["cwd"] / "vectors.npy"), np.load(out)["embeddings"])


def test_an_editable_install_is_refused(tmp_path):
    output = python(*INSTALL, tmp_path / "site", "-e", fork(tmp_path / "source"), status=1)
    assert "error: an editable install" in output


def test_heads_works_when_copied_alone(tmp_path):
    shutil.copytree(ROOT / "heads", tmp_path / "heads")
    program = """
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
from heads import HeadSGD, ShardedHead
assert not hooks, "importing has installed a hook on every optimiser"
head = ShardedHead(8, 20, ["cpu", "cpu"])
optimizer, batch, losses = HeadSGD(head, 0.01), (torch.randn(4, 8), torch.arange(4)), []
for _ in range(9):
    losses.append(head(*batch).loss)
    losses[-1].backward()
    optimizer.step()
print(bool(losses[-1] < losses[0] / 2))
"""
    assert python("-c", program, cwd=tmp_path) == "True\n"
