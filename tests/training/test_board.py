"""What a run leaves for TensorBoard and the profiler, read back."""

import io
import json
import shutil

import numpy as np
import pytest
from helpers import metrics, run_train, series
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from utils.evaluation.pictures import QUERY, RIGHT, WRONG

pytestmark = pytest.mark.usefixtures("in_full")


def test_every_tab_has_its_content(flags, faces, tmp_path):
    val = shutil.copytree(faces / "val", tmp_path / "val")
    (val / "person00").rename(val / "<b>a\tb\n*c*")
    run_train(*flags, "--val_path", val, "--max_steps", 6, "--profile")
    run = tmp_path / "run"
    events = EventAccumulator(str(run), size_guidance={"histograms": 0}).Reload()

    training = ["loss", "accuracy", "lr", "head_lr", "loss_scale", "grad_norm", "skipped_steps"]
    for tag in [
        *(f"train/{name}" for name in training),
        "speed/samples_per_second",
        "speed/share_waiting_for_data",
        "memory/cpu",
    ]:
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(series(run, tag)) != []
    assert [event.step for event in events.Scalars("val/map")] == [0, 6]
    for name in ("target_cos", "hardest_negative", "feature_norm"):
        assert [event.histogram_value.num for event in events.Histograms(f"train/{name}")] == [12] * 6

    batch, matches = (
        Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string))
        for tag in ("train/batch", "val/nearest_matches")
    )
    frames = {tuple(pixel) for pixel in np.array(matches)[::70, ::70].reshape(-1, 3)}
    assert batch.size == (8 * 16, 16)
    assert frames == {QUERY, RIGHT, WRONG}

    assert [image.step for image in events.Images("val/curves")] == [0, 6]

    labels = (run / "00006/val/metadata.tsv").read_text().splitlines()
    assert len(labels) == 21
    assert labels[1] == "<b>a\\tb\\n*c*\t0.png"
    assert (run / "00006/val/sprite.png").exists()
    assert np.loadtxt(run / "00006/val/tensors.tsv").shape == (20, 16)
    hparams = HParamsPluginData.FromString(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert hparams.session_start_info.hparams["loss"].string_value == "am"
    assert events.Scalars("final/val/map")[0].value == pytest.approx(series(run, "val/map")[-1])
    assert events.PluginTagToContent("custom_scalars")

    phases = {event["name"] for event in json.loads((run / "trace.json").read_text())["traceEvents"]}
    assert {"data", "backbone forward", "head forward", "head backward", "backbone backward", "update"} <= phases


@pytest.mark.parametrize("sets", [["val"], ["val", "train"]])
def test_the_first_group_says_whether_it_learns(flags, faces, tmp_path, sets):
    run_train(*flags, "--val_path", *(faces / name for name in sets), "--max_steps", 2, "--allow_overlap")
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    tags = [tag for kind in ("scalars", "images", "histograms") for tag in events.Tags()[kind]]
    first = min(tag.split("/")[0] for tag in tags)
    shown = {tag.removeprefix(f"{first}/") for tag in tags if tag.startswith(f"{first}/")}

    prefixes = ["val"] if len(sets) == 1 else [f"val/{name}" for name in sets]
    scores = {f"{prefix}/{score}" for prefix in prefixes for score in ("map", "rank1")}
    assert {"train/loss", "train/accuracy", *scores} <= shown
    assert len(shown) <= 2 + 4 * len(sets)
    for tag in shown:
        copy, original = ([(e.step, e.value) for e in events.Scalars(name)] for name in (f"{first}/{tag}", tag))
        assert copy == original
    assert not any(tag.startswith(first) for line in metrics(tmp_path / "run") for tag in line)
