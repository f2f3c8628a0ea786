"""--margin_by_size, and margins that a trainer sets for each class."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import refused, run_train, series
from trainer_helpers import assert_resumes_exactly, modified, recorded

from heads import MARGINS
from utils.training.flags import parse_options

SIZES = torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 8, 8, 8, 8])


@pytest.fixture
def flags(flags, faces, smooth, tmp_path):
    data = shutil.copytree(faces / "train", tmp_path / "tail")
    for path in data.glob("*/*"):
        if int(path.stem) >= SIZES[int(path.parent.name[-2:])]:
            path.unlink()
    return [*flags, *smooth, "--data_path", data]


@pytest.mark.filterwarnings("ignore:there are as many samples")
@pytest.mark.parametrize("how", ["flag", "build", "compute_loss"])
def test_the_first_loss_is_that_of_the_formula(how, flags, tmp_path, capsys):
    t = SIZES**-0.25
    margins = (t - t.min()) / (t.max() - t.min()) * 0.45 + 0.05

    def compute_loss(self, features, batch):
        self.head.margin.margin = margins[batch.labels]
        return self.head(features, batch.labels).loss

    trainer = {
        "flag": modified(),
        "build": modified(build=lambda self: setattr(self.head.margin, "margin", margins.numpy())),
        "compute_loss": modified(compute_loss=compute_loss),
    }[how]
    more = ["--margin_by_size", 0.05, 0.5] if how == "flag" else []
    net, centers, (batch, *_) = recorded([*flags, "--loss", "arcface", *more], trainer)
    angles = (F.normalize(net(net.normalize(batch.images))) @ F.normalize(centers).T).acos()
    expected = F.cross_entropy(64 * (angles + margins * F.one_hot(batch.labels, 12)).cos(), batch.labels)
    assert series(tmp_path / "run")[0] == pytest.approx(expected.item(), rel=1e-5)
    assert "no checkpoint will hold" not in capsys.readouterr().err


def test_it_resumes_exactly(flags, tmp_path):
    assert_resumes_exactly([*flags, "--loss", "circle", "--margin_by_size", 0.1, 0.3, "--num_classes", 15], tmp_path)


def test_it_replaces_a_recipe_s_margin_and_is_refused_where_it_cannot_count(flags, monkeypatch):
    sets_its_own = {"set_class_sizes": lambda self, sizes: setattr(self, "margin", 1 / sizes)}
    monkeypatch.setitem(MARGINS, "whale", type("Whale", (MARGINS["am"],), sets_its_own))
    assert parse_options(["--margin_by_size", "0.1", "0.2"]).margin is None
    for more, message in [
        (["--margin", 0.3], "give only one"),
        (["--margin_by_size", 0.5, 0.1], "the lower one first"),
        (["--loss", "softmax"], "--margin_by_size: --loss softmax has no margin"),
        (["--loss", "sphereface"], "give 1 or more"),
        (["--loss", "whale"], "sets margins of its own"),
        (["--loss", "combined", "--loss_args", "m2=0.3"], "m2 would replace the margins"),
    ]:
        with refused(message):
            run_train(*flags, "--margin_by_size", 0.1, 0.2, *more)
    with refused("Softmax has no margin to set"):
        run_train(
            *flags, "--loss", "softmax", trainer=modified(lambda it: setattr(it.head.margin, "margin", 1 / SIZES))
        )


def test_a_scheduled_margin_and_scale_do_not_replace_the_flags_on_a_resume(flags, tmp_path):
    def build(self):
        self.peaks = self.head.margin.margin, self.head.margin.scale

    def compute_loss(self, features, batch):
        self.head.margin.margin, self.head.margin.scale = (peak * self.step / 7 for peak in self.peaks)
        return self.head(features, batch.labels).loss

    assert_resumes_exactly([*flags, "--margin", 0.5], tmp_path, modified(build, compute_loss=compute_loss))
    record = json.loads((tmp_path / "broken/run.json").read_text())
    assert (record["margin"], record["scale"]) == (0.5, 30)
    with pytest.raises(ValueError, match="Softmax has no margin to set"):
        run_train(
            *flags,
            "--loss",
            "softmax",
            trainer=modified(lambda it: setattr(it, "peaks", (1, 1)), compute_loss=compute_loss),
        )
