"""The wheel, installed outside the checkout; and heads/ on its own."""

import os
import shutil
import zipfile

from helpers import ROOT, fork, python, series


def test_the_wheel_installs_one_name_and_trains_anywhere(flags, faces, tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=fork(tmp_path / "source"))
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"shardhead"}
    folders = ("data", "heads", "models", "recipes", "tools", "utils")
    files = [path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob("*")]
    wanted = {f"shardhead/{path}" for path in files if path.suffix in (".py", ".toml")}
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel)

    theirs = tmp_path / "their project"
    (theirs / "data").mkdir(parents=True)
    for name in ("utils.py", "models.py", "tools.py", "data/__init__.py"):
        (theirs / name).write_text("raise ImportError('the wrong module')")
    settings = {"cwd": theirs, "env": os.environ | {"PYTHONPATH": f"{theirs}{os.pathsep}{tmp_path / 'site'}"}}
    command = tmp_path / "site/bin/shardhead"
    for step, start_method in enumerate(["fork", "spawn"], 1):
        more = ["--recipe", "omniglot", "--num_workers", 1, "--worker_start", start_method, "--resume", "auto"]
        python(command, "train", *flags, *more, "--max_steps", step, **settings)
    assert len(series(tmp_path / "run")) == 2
    assert "usage: shardhead train|evaluate|embed|export|prepare|audit" in python(command, "nope", status=1, **settings)
    spawning = "import multiprocessing as m, shardhead.utils.command as c; m.set_start_method('spawn'); c.main()"
    for out, program in (("forked", [command]), ("spawned", ["-c", spawning])):
        packing = ["--data_path", faces / "val", "--out", out, "--num_workers", 1]
        assert "packed 20 images of 5 classes" in python(*program, "prepare", *packing, **settings)
    auditing = ["--checkpoint", tmp_path / "run", "--out", "audit", "--gpus", "cpu", "--num_workers", 1]
    assert "audited 96 images of 12 classes" in python("-c", spawning, "audit", *auditing, **settings)
    python("-c", "from shardhead.heads import ShardedHead; ShardedHead(4, 9, ['cpu'])", **settings)


def test_heads_works_when_copied_alone(tmp_path):
    shutil.copytree(ROOT / "heads", tmp_path / "heads")
    program = """
import torch
from heads import HeadSGD, ShardedHead
head = ShardedHead(8, 20, ["cpu", "cpu"])
optimizer, batch, losses = HeadSGD(head, 0.01), (torch.randn(4, 8), torch.arange(4)), []
for _ in range(9):
    losses.append(head(*batch).loss)
    losses[-1].backward()
    optimizer.step()
print(bool(losses[-1] < losses[0] / 2))
"""
    assert python("-c", program, cwd=tmp_path) == "True\n"
