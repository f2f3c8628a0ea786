"""The protocols against slow, literal versions of their definitions; and evaluate.py and embed.py."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import call, metrics, refused, run_train
from scoring_helpers import CPUS, literal_retrieval, random_set
from torch.utils._python_dispatch import TorchDispatchMode

import embed
import evaluate
from data import open_images
from utils.evaluation import retrieval
from utils.evaluation.retrieval import Embedded, retrieve
from utils.evaluation.verification import verify


@pytest.mark.parametrize("block", [200, 2**21])
@pytest.mark.parametrize("seed", range(3))
def test_retrieval(seed, block, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK", block)
    torch.manual_seed(seed)
    centers = torch.randn(40, 8)
    queries, gallery = (random_set(count, centers, sightings=2 * seed) for count in (70, 130))
    scores = retrieve(queries, gallery, CPUS).scores
    assert list(scores.values()) == pytest.approx(literal_retrieval(queries, gallery))
    assert scores["queries_without_match"]


def test_hits_at_ranks_1_and_3_and_features_that_have_collapsed():
    query = Embedded(torch.tensor([[1.0, 0]]), torch.tensor([5]), torch.tensor([0]))
    gallery = Embedded(torch.tensor([[0.9, 0], [0.8, 0], [0.7, 0]]), torch.tensor([5, 0, 5]), torch.ones(3))
    scores = retrieve(query, gallery, CPUS).scores
    assert [scores[key] for key in ("map", "map_trapezoid", "minp")] == pytest.approx(
        [0.833333, 0.791667, 2 / 3], abs=1e-6
    )
    assert retrieve(query, gallery._replace(features=torch.ones(3, 2)), CPUS).scores["rank1"] == 0
    with refused("no query has a match"):
        retrieve(query, gallery._replace(cameras=torch.zeros(3)), CPUS)


def test_a_gallery_of_a_million_never_makes_a_larger_tensor_than_a_block():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    centers = torch.randn(5000, 8)
    queries, gallery = random_set(40, centers), random_set(1_000_000, centers)
    with Watch():
        scores = retrieve(queries, gallery, CPUS).scores
    assert scores["queries"] > 35
    assert max(sizes) <= retrieval.BLOCK


def test_verification():
    torch.manual_seed(0)
    same, first = torch.rand(2503) < 0.5, F.normalize(torch.randn(2503, 8))
    second = F.normalize(first * same[:, None] + 0.4 * torch.randn(2503, 8))
    distances, truth = (first - second).double().square().sum(1).numpy(), same.numpy()
    accuracies = []
    for fold in np.array_split(np.arange(2503), 10):
        rest = np.setdiff1d(np.arange(2503), fold)
        best = max(np.arange(400) / 100, key=lambda threshold: np.mean((distances[rest] < threshold) == truth[rest]))
        accuracies.append(np.mean((distances[fold] < best) == truth[fold]))
    scores = verify(first, second, same)[0]
    assert (scores["accuracy"], scores["accuracy_std"]) == pytest.approx((np.mean(accuracies), np.std(accuracies)))
    allowed = [threshold for threshold in distances if np.mean(distances[~truth] < threshold) <= 0.01]
    assert scores["tar_at_far_1e-2"] == pytest.approx(np.mean(distances[truth] < max(allowed)))
    assert scores["tar_at_far_1e-4"] is None
    assert verify(first, second, same | True)[0]["tar_at_far_1e-1"] is None


@pytest.mark.parametrize("flip", [0, 0.5])
def test_evaluate_and_embed_agree_with_training(flags, smooth, faces, tmp_path, flip):
    flags += smooth
    images = [path.read_bytes() for path in sorted((faces / "val").glob("*/*"))]
    (tmp_path / "pairs.bin").write_bytes(
        pickle.dumps((images + images[1:] + images[:1], [True] * 10 + [True, False] * 5))
    )
    run_train(*flags, "--flip", flip, "--max_steps", 4, "--val_path", faces / "val", tmp_path / "pairs.bin")
    for head_piece in (tmp_path / "run").glob("checkpoints/*/head-*"):
        head_piece.unlink(missing_ok=True)
    common, logged = (
        ["--checkpoint", tmp_path / "run", "--gpus", "cpu", "--num_workers", 0],
        metrics(tmp_path / "run")[-1],
    )

    call(evaluate, *common, "--json", tmp_path / "both.json")
    both = json.loads((tmp_path / "both.json").read_text())
    assert both["pairs"]["accuracy"] == logged["val/pairs/accuracy"]
    call(evaluate, *common, "--val_path", faces / "val", "--json", tmp_path / "one.json")
    one = json.loads((tmp_path / "one.json").read_text())
    assert one["map"] == pytest.approx(logged["val/val/map"])
    assert one["protocol"].startswith("each image against")

    shutil.copytree(faces / "val", tmp_path / "photos")
    original = open_images(faces / "val")[0].load(0)
    original.transpose(0).save(tmp_path / "photos/z mirrored.png")
    call(embed, *common, "--data_path", tmp_path / "photos", "--out", tmp_path / "e.npz")
    with np.load(tmp_path / "e.npz") as archive:
        paths, features = archive["paths"], torch.from_numpy(archive["embeddings"])
    assert (paths[0], paths[-1]) == ("person00/0.png", "z mirrored.png")
    assert features.norm(dim=1).allclose(torch.ones(21))
    assert features[0].allclose(features[-1], atol=1e-5) == bool(flip)
    everything = Embedded(features[:20], torch.arange(20) // 4, torch.arange(20))
    assert literal_retrieval(everything, everything)[3] == pytest.approx(one["map"])


def test_a_re_id_root_brings_its_own_validation(flags, market, tmp_path, capsys):
    run_train(*flags, "--data_path", market, "--images_per_identity", 3, "--max_steps", 1)
    assert "query against gallery, across cameras" in capsys.readouterr().out
    assert metrics(tmp_path / "run")[0]["val/minp"]
