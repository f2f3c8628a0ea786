"""A backbone with several outputs and with inputs: in training, and wherever the model goes afterwards."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    call,
    examples,
    part,
    refused,
    run_example,
    run_train,
    saved,
    scores_of,
    series,
    small_run,
)
from open_trainer import Conditioned, WithTerms, conditioned_flags, further_terms, run_conditioned
from PIL import Image
from torch import nn
from trainer_helpers import (
    Untrained,
    am_softmax,
    assert_follows_a_plain_loop,
    assert_resumes_exactly,
    literal_triplet,
    modified,
    recorded,
)

import embed
import export
from data import open_training_set
from models import BACKBONES, Backbone
from tools import audit, prepare

CAMERAS, SPECIES = {"c1": 0, "c2": 1, "c3": 2}, {"ape": 0, "cat": 1, "dog": 2}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(BACKBONES, "conditioned", Conditioned)


@pytest.fixture
def flags(flags, animals):
    return [*flags, *conditioned_flags(animals), "--allow_overlap"]  # some of these tests swap the two sets


@pytest.fixture(scope="module")
def run(faces, animals, tmp_path_factory):
    run = tmp_path_factory.mktemp("conditioned") / "run"
    run_conditioned(*small_run(faces, run), *conditioned_flags(animals), "--ema", 0.9)
    return run


def rows_of(table):
    return list(csv.DictReader(table.read_text().splitlines()))


def inputs_of(rows):
    """By hand, with the indices of training."""
    return {
        "cameras": torch.tensor([CAMERAS.get(row["camera"], -1) for row in rows]),
        "age": torch.tensor([float(row["age"]) for row in rows]),
        "species": torch.tensor([SPECIES.get(row["species"], -1) for row in rows]),
    }


@torch.no_grad()
def plain_embeddings(run, rows):
    net = Conditioned(16, (16, 16)).eval()
    net.load_state_dict(part(saved(run), "ema/"))
    pixels = torch.tensor(np.stack([Image.open(row["path"]).resize((16, 16), Image.BICUBIC) for row in rows]))
    images = pixels.permute(0, 3, 1, 2) / 127.5 - 1
    return F.normalize(sum(net(view, **inputs_of(rows))["features"] for view in (images, images.flip(3)))).numpy()


@pytest.mark.parametrize("more", [[], ["--gpus", "cpu,cpu,cpu", "--micro_batches", 2]])
def test_training_equals_a_plain_loop(flags, animals, tmp_path, more):
    net, centers, batches = recorded([*flags, "--out_dir", tmp_path / "recorded"], WithTerms)
    run_train(*flags, "--max_steps", 3, *more, trainer=WithTerms)
    rows, at_the_neck = rows_of(animals / "train.csv"), []
    net.neck.register_forward_pre_hook(lambda _, arguments: at_the_neck.append(arguments[0]))
    optimizer = torch.optim.SGD([*net.parameters(), centers], 0.002, 0.9, weight_decay=5e-4, nesterov=True)

    def loss_of(batch):
        inputs = inputs_of([rows[index] for index in batch.indices])
        outputs = net(net.normalize(batch.images), **inputs)
        loss = am_softmax(outputs["features"], centers, batch.labels) + further_terms(outputs, inputs)
        return loss + 0.5 * literal_triplet(at_the_neck[-1], batch.labels, 0.3)

    assert_follows_a_plain_loop(tmp_path / "run", net, optimizer, batches, loss_of)


def test_it_resumes_exactly_with_micro_batches_and_an_average(flags, tmp_path):
    assert_resumes_exactly([*flags, "--micro_batches", 2, "--ema", 0.9], tmp_path, WithTerms)


def test_two_nodes_give_one_process_s_result(flags, nodes, tmp_path):
    flags += ["--max_steps", 4, "--ema", 0.9]
    run_conditioned(*flags, "--out_dir", tmp_path / "one", "--micro_batches", 2)
    nodes(*[[run_conditioned, *flags]] * 2)
    for tag in ("train/loss", "train/further"):
        assert series(tmp_path / "run", tag) == pytest.approx(series(tmp_path / "one", tag), rel=1e-4)
    assert series(tmp_path / "run", "val/map")[1:] == pytest.approx([scores_of(tmp_path / "run")["map"]])


def test_validation_gives_each_image_its_own_inputs(flags, animals, tmp_path):
    seen = []
    metrics = {"compute_metrics": lambda _, features, data: seen.append(features.numpy()) or {}}
    run_train(*flags, "--max_steps", 2, "--ema", 0.9, trainer=type("Seeing", (WithTerms,), metrics))
    assert seen[-1].shape == (20, 22)
    np.testing.assert_allclose(seen[-1], plain_embeddings(tmp_path / "run", rows_of(animals / "val.csv")), atol=1e-5)


@pytest.mark.parametrize("model", ["run", "model.pt", "model.onnx", "old.onnx"])
def test_the_inputs_go_wherever_the_model_goes(model, run, animals, tmp_path, capsys, monkeypatch):
    pytest.importorskip("onnxruntime")
    path, rows = run if model == "run" else tmp_path / model, rows_of(animals / "val.csv")
    if model != "run":
        call(export, "--checkpoint", run, "--out", path, *["--opset", 13] * (model == "old.onnx"))
    expected, paths = plain_embeddings(run, rows), [row["path"] for row in rows]
    assert scores_of(path, "--val_path", run)["map"] == pytest.approx(series(run, "val/map")[-1], abs=1e-5)
    assert "4 of 20 images have no name that training saw (such as 'eel'; it saw 'ape'" in capsys.readouterr().err

    more = ["--out", tmp_path / "e.npz", "--num_workers", 0, "--batch_size", 7]
    call(embed, "--checkpoint", path, "--data_path", animals / "val.toml", *more)
    np.testing.assert_allclose(np.load(tmp_path / "e.npz")["embeddings"], expected, atol=1e-5)

    loaded = embed.load_model(path, gpus="cpu,cpu")
    assert (loaded.feature_dim, loaded.inputs) == (22, {"cameras": list("123"), "age": None, "species": list(SPECIES)})
    given = {"age": [float(row["age"]) for row in rows], "species": [row["species"] for row in rows]}
    for cameras in ([row["camera"] for row in rows], np.array([int(row["camera"][1]) for row in rows])):
        np.testing.assert_allclose(loaded.embed(paths, cameras=cameras, **given), expected, atol=1e-5)

    if model == "model.onnx":  # as docs/export.md uses it
        monkeypatch.chdir(tmp_path)
        exec(examples("export.md")[0], names := {})
        given["species"] = [name if name in SPECIES else None for name in given["species"]]
        cameras = [row["camera"][1] if row["camera"] in CAMERAS else None for row in rows]
        np.testing.assert_allclose(names["embed"](paths, cameras=cameras, **given), expected, atol=1e-5)
        with pytest.raises(ValueError, match="c2"):
            names["embed"](paths[:1], cameras=["c2"], age=[1], species=["cat"])


def test_whatever_lacks_an_input_is_refused(run, flags, faces, animals, tmp_path):
    (tmp_path / "plain.toml").write_text(f'path = "{animals}/train.csv"\nlabel = "label"')
    for flag in ("--data_path", "--val_path"):
        with refused("plain.toml has no column 'age' .*takes as an input.* columns ="):
            run_train(*flags, flag, tmp_path / "plain.toml")
    with refused("val has no column 'cameras', which the backbone takes"):
        scores_of(run, "--val_path", faces / "val")
    with refused("val has no column 'cameras', which the backbone takes"):
        call(embed, "--checkpoint", run, "--data_path", faces / "val", "--out", tmp_path / "e.npz")
    model, image = embed.load_model(run), faces / "val/person00/0.png"
    for inputs, message in [
        ({"cameras": [1], "age": [2]}, r"pass species=\[...\], with a name for each image"),
        ({"cameras": [1, 2], "age": [2], "species": ["cat"]}, "pass cameras="),
        ({"cameras": [1], "age": ["old"], "species": ["cat"]}, "'age' holds numbers"),
        ({"cameras": [1], "age": [2], "species": ["cat"], "sex": ["f"]}, "takes no input 'sex'"),
    ]:
        with refused(message):
            model.embed([image], **inputs)
    torch.save(part(saved(run), "backbone/"), tmp_path / "bare.pt")
    with refused("does not say what the conditioned's input 'cameras' held"):
        embed.load_model(tmp_path / "bare.pt", backbone="conditioned", image_size=16, feature_dim=16)


def test_what_needs_one_width_refuses_another(run, flags, animals, tmp_path):
    with refused("embeddings have 22 features, and its centres 16"):
        call(audit, "--checkpoint", run, "--out", tmp_path / "audit", "--num_workers", 0)
    with refused("these have 22 features, and a centre 16"):
        run_train(*flags, "--data_path", animals / "val.toml", "--pretrained", run, "--keep_centers")


def test_a_name_keeps_its_index_in_a_run_that_starts_from_it(run, flags, animals):
    train = run_train(
        *flags, "--data_path", animals / "val.toml", "--pretrained", run, trainer=Untrained
    ).datasets.train
    assert train.columns.names == {"cameras": list("1239"), "species": ["ape", "cat", "dog", "eel"]}
    assert train.cameras[:4].tolist() == [1, 2, 3, 1]


def test_a_name_keeps_its_index_when_the_data_changes_before_a_resume(flags, animals, tmp_path):
    data = shutil.copytree(animals, tmp_path / "data")
    flags += ["--data_path", data / "train.toml", "--backbone", "tiny"]
    run_train(*flags, "--max_steps", 1)
    (data / "train.csv").write_text((animals / "train.csv").read_text().replace("ape", "bat"))
    run_train(*flags, "--max_steps", 2, "--resume", "auto")
    assert json.loads((tmp_path / "run/columns.json").read_text())["species"] == ["ape", "cat", "dog", "bat"]


def test_a_name_that_only_held_out_images_have_is_unknown(flags, animals, tmp_path):
    data = shutil.copytree(animals, tmp_path / "data")
    rows = [row.rsplit(",", 1)[0] + "," + row.split(",")[1] for row in (animals / "train.csv").read_text().split("\n")]
    (data / "train.csv").write_text("\n".join(rows).replace("age,label", "age,species"))  # one for each identity
    trainer = run_train(*flags, "--data_path", data / "train.toml", "--hold_out", 8, trainer=Untrained)
    assert trainer.replicas.input_names["species"] == sorted(trainer.datasets.train.class_names)


def test_cameras_keep_their_names_when_sets_are_joined_or_packed(flags, market, faces, tmp_path, capsys):
    other, seen = shutil.copytree(market, tmp_path / "other"), []
    metrics = {"compute_metrics": lambda _, features, data: seen.append(set(data.columns["cameras"])) or {}}
    flags = [*small_run(faces, tmp_path / "run"), "--max_steps", 0]
    run_train(*flags, "--data_path", market, other, trainer=modified(**metrics))
    assert seen == [{0, 1, 2}, {3, 4, 5}]

    call(prepare, "--data_path", market, "--out", tmp_path / "packed", "--num_workers", 0)
    assert open_training_set(tmp_path / "packed").columns.names == {"cameras": list("123")}
    manifest = tmp_path / "packed/train.shardhead.json"  # as 8faf59b wrote it
    manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "camera_names"}))
    more = ["--backbone", "camera_aware", "--data_path", tmp_path / "packed", "--val_path", market]
    run_example("camera_input", *flags, *more, "--out_dir", tmp_path / "old")
    assert "20 of 20 images have no name that training saw" in capsys.readouterr().err


def test_a_teacher_gets_its_inputs_or_is_refused(run, flags, animals, nodes, tmp_path):
    command = ["distillation", *flags, "--backbone", "tiny", "--freeze_bn", "--teacher", run, "--max_steps", 1]
    run_example(*command, "--out_dir", tmp_path / "one")
    nodes(*[[distil, *command]] * 2)
    tag = "train/distillation"
    assert series(tmp_path / "run", tag) == pytest.approx(series(tmp_path / "one", tag), rel=1e-4)
    with refused("trained with other names in its input 'cameras'"):
        run_example(*command, "--data_path", animals / "val.toml", "--out_dir", tmp_path / "other")


def distil(*command):
    BACKBONES["conditioned"] = Conditioned
    run_example(*command)


def test_an_output_without_a_row_for_each_image_is_refused(flags, monkeypatch):
    class Odd(Backbone):
        def forward(self, images):
            return {"features": self.body(images), "means": self.body(images).mean(0)}

    monkeypatch.setitem(BACKBONES, "odd", lambda dim, _: Odd(nn.Sequential(nn.Flatten(), nn.Linear(768, dim))))
    with refused(r"output 'means' has the shape \[16\] .* a row for each image"):
        run_train(*flags, "--backbone", "odd")


def test_a_column_that_the_set_lacks_is_named(flags):
    with refused("train.toml has no column 'sex' \\(it has 'cameras', 'age', 'species'\\)"):
        run_train(*flags, trainer=modified(loss=lambda self, features, batch: batch.columns["sex"].mean()))


def test_an_input_that_the_set_lacks_is_refused(flags, monkeypatch):
    monkeypatch.setattr(Conditioned, "inputs", ("camera", "age", "species"))
    with refused('the cameras\' column is called "cameras"'):
        run_train(*flags)


def test_build_may_add_a_column(flags):
    def adding(values):
        def loss(self, features, batch):
            assert batch.columns["mine"].tolist() == (batch.indices / 2).tolist()
            return 0

        return modified(lambda self: self.datasets.train.columns.update(mine=values), loss)

    with refused("the column 'mine' has 120 values: give one for each of 96 images"):
        run_train(*flags, trainer=adding(np.arange(120)))
    run_train(*flags, "--max_steps", 2, trainer=adding(np.arange(96) / 2))


def test_missing_numbers_are_named_when_a_run_diverges(flags, animals, tmp_path):
    data = shutil.copytree(animals, tmp_path / "data")
    (data / "train.csv").write_text(re.sub(r"\d+\.[1-7]\d*,", ",", (animals / "train.csv").read_text()))
    with refused("diverged.*the column 'age' has missing numbers"):
        run_train(*flags, "--data_path", data / "train.toml", "--max_steps", 2)
