"""What a run leaves for TensorBoard and the profiler, read back."""

import io
import json
import shutil

import numpy as np
import pytest
from helpers import run_train, series
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from utils.reporting.pictures import QUERY, RIGHT, WRONG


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
    assert batch.size == (8 * 16, 16) and frames == {QUERY, RIGHT, WRONG}

    labels = (run / "00006/val/metadata.tsv").read_text().splitlines()
    assert len(labels) == 21 and labels[1] == "<b>a\\tb\\n*c*\t0.png" and (run / "00006/val/sprite.png").exists()
    assert np.loadtxt(run / "00006/val/tensors.tsv").shape == (20, 16)
    hparams = HParamsPluginData.FromString(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert hparams.session_start_info.hparams["loss"].string_value == "am"
    assert events.Scalars("final/val/map")[0].value == pytest.approx(series(run, "val/map")[-1])
    assert events.PluginTagToContent("custom_scalars")

    phases = {event["name"] for event in json.loads((run / "trace.json").read_text())["traceEvents"]}
    assert {"data", "backbone forward", "head forward", "head backward", "backbone backward", "update"} <= phases
