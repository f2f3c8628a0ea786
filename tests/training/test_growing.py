"""--keep_centers, from one of our runs and from one of InsightFace's."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import after_each_step, assert_identical, call, part, refused, run_train, saved, write_identities
from trainer_helpers import Untrained

import embed
from utils.checkpoint import head_state

IMAGES = torch.randint(256, (12, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def loss_of(trainer, names):
    """On one fixed batch, whose labels are given by their classes' names."""
    labels = torch.tensor([list(trainer.datasets.train.class_names).index(name) for name in names])
    with trainer.replicas.averaged():
        return float(trainer.head.eval()(torch.cat(trainer.replicas.embed(IMAGES, mirror=False)), labels).loss)


def test_the_same_classes_in_another_order_give_the_same_loss(flags, faces, market, tmp_path, monkeypatch, capsys):
    flags += ["--loss", "curricularface", "--sub_centers", 2, "--ema", 0.9, "--val_path", faces / "val"]
    trainers, sets = [], [faces / "train", market]
    after_each_step(monkeypatch, lambda _, trainer: trainers.append(trainer))
    monkeypatch.setattr(head_state, "PIECE_BYTES", 320)
    run_train(*flags, "--data_path", *sets, "--max_steps", 6)
    more = ["--pretrained", tmp_path / "run", "--keep_centers", "--out_dir", tmp_path / "new", "--gpus", "cpu,cpu,cpu"]
    grown = run_train(*flags, "--data_path", *sets[::-1], *more, trainer=Untrained)
    names = list(trainers[0].datasets.train.class_names)
    assert "24 kept from" in capsys.readouterr().out
    assert names != list(grown.datasets.train.class_names)
    assert loss_of(grown, names[::2]) == pytest.approx(loss_of(trainers[0], names[::2]), rel=1e-5)


def test_new_classes_start_from_their_images_on_any_nodes(flags, faces, tmp_path, nodes, capsys):
    run_train(*flags, "--num_epochs", 1)
    write_identities(tmp_path / "more", range(20, 23), 3)
    old = shutil.copytree(faces / "train", tmp_path / "train")
    shutil.rmtree(old / "person04")
    call(embed, "--checkpoint", tmp_path / "run", "--data_path", tmp_path / "more", "--out", tmp_path / "e.npz")
    (tmp_path / "more/person01/spoilt.png").write_text("no image")
    flags += [
        "--data_path",
        tmp_path / "more",
        old,
        "--pretrained",
        tmp_path / "run",
        "--keep_centers",
        "--shared_names",
        "apart",
        "--max_steps",
        0,
    ]
    run_train(*flags, "--out_dir", tmp_path / "new")
    out, err = capsys.readouterr()
    assert "11 kept from" in out
    assert "3 new and 1 dropped" in out
    assert "spoilt.png is not an image" in err
    before, after = (saved(tmp_path / name)["head/weight"] for name in ("run", "new"))
    assert_identical(after[3:], before[[0, 1, 2, 3, *range(5, 12)]])
    means = torch.from_numpy(np.load(tmp_path / "e.npz")["embeddings"]).view(3, 3, -1).mean(1)
    torch.testing.assert_close(after[:3], F.normalize(means) * before.norm(dim=1).mean())
    nodes(*[[*flags, "--out_dir", tmp_path / "nodes"]] * 2)
    torch.testing.assert_close(saved(tmp_path / "nodes")["head/weight"], after)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_of_insightface_s(flags, faces, tmp_path, monkeypatch, is_old):
    for number in range(12):
        shutil.copytree(faces / f"train/person{number:02}", tmp_path / f"set/{number}")
    flags += ["--data_path", tmp_path / "set", "--gpus", "cpu"]
    trainers, theirs, names = [], tmp_path / "theirs", list(map(str, range(12)))
    after_each_step(monkeypatch, lambda _, trainer: trainers.append(trainer))
    run_train(*flags, "--max_steps", 4)
    backbone, files = part(saved(tmp_path / "run"), "backbone/"), []
    theirs.mkdir()
    for rank, rows in enumerate(saved(tmp_path / "run")["head/weight"].tensor_split(11)):  # 10 must come after 9
        files.append(theirs / (f"rank_{rank}_softmax_weight.pt" if is_old else f"checkpoint_gpu_{rank}.pt"))
        whole = {"epoch": 3, "state_dict_backbone": backbone, "state_dict_softmax_fc": {"weight": rows}}
        torch.save(rows if is_old else whole, files[-1])
    if is_old:
        torch.save(backbone, theirs / "backbone.pth")
    flags += ["--pretrained", theirs, "--keep_centers", "--out_dir", tmp_path / "new", "--gpus", "cpu,cpu"]
    assert loss_of(run_train(*flags, trainer=Untrained), names) == pytest.approx(loss_of(trainers[0], names), rel=1e-5)
    for rank, message in [(10, "has 11 centres, but .* labels up to 11"), (3, "lacks the file of rank 3")]:
        files[rank].unlink()
        with refused(f"{message}, so .* head is short of rows"):
            run_train(*flags)
