"""The docs' examples, applied as a reader would apply them."""

import re
import sys
from unittest.mock import patch

import numpy as np
import pytest
from head_helpers import check_contract, make_head
from helpers import ROOT, assert_identical, examples, fork, python, refused, run_train, saved, series, vgpu

import heads
from embed import load_model
from models import BACKBONES


def edit(path, anchor, addition):
    text = path.read_text()
    assert text.count(anchor) == 1
    path.write_text(text.replace(anchor, anchor + addition))


def test_a_fork_with_a_new_loss_and_data_source(flags, tmp_path):
    root = fork(tmp_path / "fork")
    source, dispatch = examples("extend/data.md")
    loss = re.search(r"@register.*\n\n\n", (ROOT / "examples/new_margin.py").read_text(), re.DOTALL)[0]
    with open(root / "heads/losses.py", "a") as losses:
        losses.write(f"\n\n{loss}")
    (root / "data/formats/npz.py").write_text(source)
    edit(root / "data/formats/recognize.py", "from .ijb import is_ijb, read_ijb\n", "from .npz import read_npz\n")
    for kind in ("Labelled", "ValidationSet"):
        edit(root / "data/formats/recognize.py", f"-> {kind}:\n    path = description.path\n", dispatch)

    draw, labels = np.random.default_rng(0), np.arange(48) // 4
    images = draw.integers(0, 128, (12, 16, 16, 3))[labels] + draw.integers(0, 128, (48, 16, 16, 3))
    np.savez(tmp_path / "set.npz", images=images.astype(np.uint8), labels=labels)
    data = ["--data_path", tmp_path / "set.npz", "--val_path", tmp_path / "set.npz"]
    python("train.py", *flags, "--loss", "quadratic", "--loss_args", "power=3", *data, "--num_epochs", 8, cwd=root)
    losses = series(tmp_path / "run")
    assert sum(losses[-8:]) < sum(losses[:8])
    assert re.search(
        r"\b\d\d passed", python("-m", "pytest", "-q", "tests/head/test_head.py", "-k", "quadratic", cwd=root)
    )


HEAD_EDITS = {
    "Give the negatives another scale": "half_scale",
    "Learn a margin for each class": "learnt_margins",
    "Change the update": "unit_centers",
}


@pytest.mark.parametrize("heading", HEAD_EDITS)
def test_an_edit_to_the_head(heading, flags, tmp_path, monkeypatch):
    root = fork(tmp_path / "fork")
    section = (ROOT / "docs/extend/head.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    for name, diff in re.findall(r"```diff\n--- (\S+)\n(.*?)```", section, re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        text = (root / name).read_text()
        assert text.count(f"\n{old}") == 1
        (root / name).write_text(text.replace(f"\n{old}", f"\n{new}"))
    monkeypatch.setenv("PYTHONPATH", str(root))
    python("tests/edited_head.py", HEAD_EDITS[heading], tmp_path, *flags, cwd=root, prefix=vgpu())


def test_every_edit_on_the_head_s_page_is_applied():
    sections = (ROOT / "docs/extend/head.md").read_text().split("\n## ")
    assert [section.splitlines()[0] for section in sections if "```" in section] == list(HEAD_EDITS)


def test_the_docs_show_every_example():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/extend/*.md"))
    assert [path.name for path in ROOT.glob("examples/[a-z]*.py") if f"examples/{path.name})" not in pages] == []


def test_the_pages_own_trainer_backbone_and_margin(flags, animals, tmp_path, monkeypatch):
    blocks = [*examples("extend/backbone.md"), *examples("extend/loss.md"), *examples("extend/trainer.md")]
    flags += ["--data_path", animals / "train.toml", "--val_path", animals / "val.toml", "--loss", "whale"]
    own = ["--balance", "--age_weight", 2, "--best_by", "minus_age_error"]
    monkeypatch.setattr(sys, "argv", ["mine.py", *map(str, flags + own)])
    with patch.dict(heads.MARGINS), patch.dict(BACKBONES):
        exec("\n".join(blocks), {"__name__": "__main__"})
        flags += ["--max_steps", 1, "--image_size", 32]
        run_train(*flags, "--backbone", "resnet14_gem", "--pretrained", "none", "--out_dir", tmp_path / "base")
        more = ["--backbone", "with_quality", "--pretrained", tmp_path / "base", "--lr", 0]
        run_train(*flags, *more, "--out_dir", tmp_path / "quality")
        weights = [saved(tmp_path / run)["backbone/body.projection.weight"] for run in ("base", "quality")]
        assert_identical(*weights)
        with refused("doesn't fit: it lacks upper.weight"):
            load_model(tmp_path / "base", backbone="with_quality")
        assert load_model(tmp_path / "quality").feature_dim == 16 + 32
    ages = series(tmp_path / "run", "train/age")
    assert sum(ages[-4:]) < sum(ages[:4])
    assert len(series(tmp_path / "run", "val/minus_age_error")) == 3


@pytest.mark.parametrize("loss", ["focal", "relative"])
def test_the_page_s_losses_keep_the_contract(loss):
    with patch.dict(heads.MARGINS):
        exec("\n".join(examples("extend/loss.md")), {})
        check_contract(make_head(loss=loss, workspace_mib=0.01), loss, "tiled")


def test_inspecting_logits():
    exec(examples("extend/logits.md")[0], names := {})
    assert names["features"].grad.any()
    assert names["classes"].shape == (8, 5)


def test_own_loop_in_fp16():
    exec(examples("extend/own-loop.md")[0].replace("shardhead.heads", "heads"), names := {})
    assert names["out"].accuracy == 1
    assert names["loss_scale"].scale < 2**16


def test_the_public_names_are_those_listed():
    listed = (ROOT / "docs/code.md").read_text().split("describes them:")[1].split("##")[0]
    assert sorted(re.findall(r"`(\w+)`", listed)) == sorted(heads.__all__)


@pytest.mark.parametrize(
    "page", ["README.md", "CHANGELOG.md", *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("docs/**/*.md"))]
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert path.exists()
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]


def test_what_the_examples_import_is_public():
    public = (ROOT / "docs/code.md").read_text().split("## What is public")[1].split("\n## ")[0]
    listed = dict(re.findall(r"- From `([\w.]+)`(.*?)(?=\n- |\Z)", public, re.DOTALL))
    for path in ROOT.glob("examples/*.py"):
        for module, names in re.findall(r"^from ([\w.]+) import (.*)", path.read_text(), re.MULTILINE):
            if (ROOT / module.split(".")[0]).is_dir() or (ROOT / f"{module}.py").exists():
                assert [name for name in names.split(", ") if f"`{name}`" not in listed[module]] == [], path


def test_the_pages_name_only_files_that_exist():
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    paths = set(re.findall(r"`((?:data|heads|models|tests|tools|utils)/[\w/]*(?:\.py)?)`", pages))
    assert [path for path in paths if not (ROOT / path).exists()] == ["data/formats/npz.py"]  # the reader writes it
