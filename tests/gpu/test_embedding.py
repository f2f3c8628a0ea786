"""Embedding on the CUDA path: in half precision, and with no wait for each batch."""

import numpy as np
import pytest
import torch
from helpers import run_train, scores_of
from PIL import Image

from benchmarks.measure import VIRTUAL, start_counting
from embed import load_model
from heads import links
from models import Replicas
from utils.evaluation.embedding import AHEAD


@pytest.fixture
def run(flags, tmp_path):
    run_train(*flags, "--gpus", "cpu", "--loss", "softmax", "--num_epochs", 10)
    return tmp_path / "run"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_features_and_the_scores(precision, run, faces, gpus):
    if precision == "bf16" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no bf16")
    devices, paths = ",".join(str(gpu.index) for gpu in gpus), sorted((faces / "val").glob("*/*"))
    exact, rounded = (load_model(run, gpus=devices, precision=each).embed(paths) for each in ("fp32", precision))
    assert 1e-5 < np.abs(exact - rounded).max() < 0.02
    flags = run, "--val_path", faces / "val", "--gpus", devices, "--precision"
    assert scores_of(*flags, precision)["map"] == pytest.approx(scores_of(*flags, "fp32")["map"], abs=0.01)


@pytest.mark.skipif(not VIRTUAL, reason="only virtual GPUs count the waits")
@pytest.mark.parametrize("workers", [0, 2])
def test_the_host_does_not_wait_and_uploads_on_streams_of_their_own(workers, run, faces, gpus, monkeypatch):
    model = load_model(run, gpus=[gpu.index for gpu in gpus], batch_size=8, num_workers=workers)
    paths, streams, move = sorted((faces / "train").glob("*/*")), [], links.move
    images = paths if workers else [Image.open(path).resize((16, 16)) for path in paths]
    monkeypatch.setattr(links, "move", lambda x, gpu: streams.append(torch.cuda.current_stream(gpu)) or move(x, gpu))
    counts = start_counting(gpus)
    model.embed(images)
    assert counts()["waits"] == 0
    assert len(streams) == 12 * 4
    assert not set(streams) & set(map(torch.cuda.current_stream, gpus))


def test_with_slow_gpus_the_host_runs_ahead_and_waits_before_it_reads(run, faces, gpus, monkeypatch):
    """Virtual GPUs finish at once, so this lets each copy arrive only when the host waits for it."""
    model, paths = load_model(run, gpus=gpus[1].index, batch_size=8, num_workers=0), sorted(faces.glob("train/*/*"))
    expected, steps, embed, synchronize = model.embed(paths), [], Replicas.embed, torch.cuda.Event.synchronize
    monkeypatch.setattr(Replicas, "embed", lambda *given: steps.append("launch") or embed(*given))
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: False)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: steps.append("wait") or synchronize(event))
    np.testing.assert_allclose(model.embed(paths), expected, atol=1e-6)
    assert steps == ["launch"] * AHEAD + ["launch", "wait"] * (12 - AHEAD) + ["wait"] * AHEAD
