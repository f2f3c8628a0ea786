"""Thresholds, IJB's templates and re-ranking, each against a dense and literal reference."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import call, refused, run_train, series
from PIL import Image
from scoring_helpers import CPUS, Largest, left_out, literal_retrieval, random_set

import embed
import evaluate
from data.alignment import TEMPLATE
from data.builtin import DrawnImages
from embed import load_model
from tools.evaluating import reranking
from utils.evaluation import verification
from utils.evaluation.retrieval import Embedded, retrieve
from utils.evaluation.verification import ALL_POWERS, Roc, verify


def assert_thresholds(scores, cosines, same, powers):
    impostors = np.sort(cosines[~same])[::-1]
    for power in powers:
        threshold, allowed = scores[f"threshold_at_far_1e-{power}"], len(impostors) // 10**power
        if not allowed:
            assert threshold is None
            assert scores[f"tar_at_far_1e-{power}"] is None
            continue
        assert threshold == pytest.approx(impostors[allowed], abs=3e-6)
        assert (impostors > threshold).sum() <= allowed
        assert scores[f"tar_at_far_1e-{power}"] == pytest.approx(np.mean(cosines[same] > impostors[allowed]))
    best = max(np.mean((cosines > candidate) == same) for candidate in [-2, *cosines[cosines > 0]])
    assert np.mean((cosines > scores["threshold_at_best_accuracy"]) == same) == best == scores["best_accuracy"]


def test_thresholds_of_pairs():
    torch.manual_seed(0)
    same, first = torch.rand(2503) < 0.5, F.normalize(torch.randn(2503, 8))
    second = F.normalize(first * same[:, None] + 0.4 * torch.randn(2503, 8))
    assert_thresholds(verify(first, second, same)[0], (first * second).sum(1).numpy(), same.numpy(), range(1, 5))


@pytest.mark.parametrize("has_gallery", [False, True])
@pytest.mark.parametrize("sightings", [0, 3])
def test_thresholds_of_all_pairs(sightings, has_gallery, monkeypatch):
    monkeypatch.setattr(verification, "SIDE", 32)
    torch.manual_seed(0)
    centers = 2 * torch.randn(12, 8)
    queries = random_set(70, centers, sightings)
    gallery = random_set(90, centers, sightings) if has_gallery else queries
    pairs = [
        (float(a @ b), bool(id_a == id_b))
        for i, (a, id_a) in enumerate(zip(*queries[:2], strict=True))
        for j, (b, id_b) in enumerate(zip(*gallery[:2], strict=True))
        if (has_gallery or i < j) and min(id_a, id_b) >= 0 and not left_out(queries, i, gallery)[j]
    ]
    roc = verification.roc_of_all_pairs(queries, gallery, CPUS)
    scores = roc.at_false_accept_rates(ALL_POWERS) | roc.at_best_accuracy()
    assert_thresholds(scores, *map(np.array, zip(*pairs, strict=True)), ALL_POWERS)


def nearest_tar(cosines, same, target):
    points = [(np.mean(cosines[~same] >= t), np.mean(cosines[same] >= t)) for t in [2, *cosines]]
    return min(points, key=lambda point: (abs(point[0] - target), -point[1]))[1]


@pytest.mark.parametrize("count", [37, 300, 1700])
def test_the_nearest_point_of_the_roc_with_ties(count):
    draw = np.random.default_rng(count)
    same = draw.random(count) < 0.3
    cosines = (0.3 * same + draw.normal(0, 0.15, count)).round(2)
    scores = Roc.of_pairs(cosines, same).at_false_accept_rates(ALL_POWERS, nearest=True)
    assert [scores[f"tar_at_far_1e-{p}"] for p in ALL_POWERS] == [
        nearest_tar(cosines, same, 10**-p) for p in ALL_POWERS
    ]


def write_ijb(root):
    """Each crop lies at a whole offset in its loose image, so that the aligned one is known. Returns the rows."""
    (root / "meta").mkdir(parents=True)
    (root / "loose_crop").mkdir()
    draw, images, rows, landmarks = np.random.default_rng(0), DrawnImages(range(6), 12), [], []
    for index in range(72):
        crop, offset, loose = (
            images.load(index).resize((112, 112)),
            draw.integers(20, size=2),
            Image.new("RGB", (140, 135)),
        )
        loose.paste(crop, tuple(offset))
        loose.save(root / f"loose_crop/{index}.png", compress_level=0)
        rows.append((crop, 900 - 7 * (index // 4), index % 4 // 3, round(draw.uniform(0.2, 1), 3)))
        landmarks.append(f"{index}.png {' '.join(map(str, (TEMPLATE + offset).ravel()))} {rows[-1][3]}")
    pairs = [(900 - 7 * a, 900 - 7 * b, int(a // 3 == b // 3)) for a in range(18) for b in range(a)]
    members = [f"{index}.png {template} {media}" for index, (_, template, media, _) in enumerate(rows)]
    tables = {
        "name_5pts_score": landmarks,
        "face_tid_mid": members,
        "template_pair_label": [f"{a} {b} {s}" for a, b, s in pairs],
    }
    for name, lines in tables.items():
        (root / f"meta/ijbc_{name}.txt").write_text("\r\n".join(lines))
    return rows, pairs


@torch.no_grad()
def test_ijb(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(verification, "_ROWS", 5)
    rows, pairs = write_ijb(tmp_path / "IJBC")
    with torch.enable_grad():
        run_train(*flags, "--val_path", tmp_path / "IJBC", "--num_epochs", 3, "--eval_every", 99)
    assert "can't be drawn" not in capsys.readouterr().err
    call(evaluate, "--checkpoint", tmp_path / "run", "--num_workers", 0, "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    backbone = load_model(tmp_path / "run", gpus="cpu").backbone()

    by_template = {}
    for crop, template, media, weight in rows:
        image = backbone.normalize(torch.from_numpy(np.array(crop.resize((16, 16), Image.BICUBIC)))[None])
        by_template.setdefault(template, {}).setdefault(media, []).append(
            weight * (backbone(image) + backbone(image.flip(3)))
        )
    unit = {
        key: F.normalize(sum(sum(each) / len(each) for each in media.values()))[0] for key, media in by_template.items()
    }
    cosines, same = np.array([unit[a] @ unit[b] for a, b, _ in pairs]), np.array([bool(s) for _, _, s in pairs])
    assert [scores[f"tar_at_far_1e-{p}"] for p in ALL_POWERS] == [
        nearest_tar(cosines, same, 10**-p) for p in ALL_POWERS
    ]
    assert scores["threshold_at_far_1e-6"] == pytest.approx(cosines[~same].max(), abs=1e-5)
    assert series(tmp_path / "run", "val/tar_at_far_1e-1")[1:] == [scores["tar_at_far_1e-1"]]

    (tmp_path / "IJBC/meta/ijbc_template_pair_label.txt").write_text("900 5 1\n900 893 0")
    with refused("names template 5, which has no image"):
        call(evaluate, "--checkpoint", tmp_path / "run")


def dense_reranking(features, k1, k2, weight):
    d = torch.cdist(features.double(), features.double()).square().numpy()
    d /= d.max(1, keepdims=True)
    order, v = d.argsort(1), np.zeros_like(d)

    def reciprocal(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    for i in range(len(d)):
        own = reciprocal(i, k1)
        theirs = [each for each in (reciprocal(c, k1 // 2) for c in own) if len(each & own) > 2 / 3 * len(each)]
        members = sorted(own.union(*theirs))
        v[i, members] = np.exp(-d[i, members]) / np.exp(-d[i, members]).sum()
    v = v[order[:, :k2]].mean(1)
    m = np.minimum(v[:, None], v[None]).sum(2)
    return torch.from_numpy((1 - weight) * (1 - m / (2 - m)) + weight * d)


@pytest.mark.parametrize("settings", [(20, 6, 0.3), (8, 11, 0.6), (2, 1, 0.1)])
@pytest.mark.parametrize(("count", "has_gallery"), [(50, True), (120, False), (12, False)])
def test_reranking(count, has_gallery, settings, monkeypatch):
    monkeypatch.setattr(reranking, "_ENTRIES", 3000)
    monkeypatch.setattr(reranking, "_BLOCK", 2000)
    torch.manual_seed(0)
    centers = 1.5 * torch.randn(count // 4, 8)
    queries = random_set(count, centers)
    gallery = random_set(130, centers) if has_gallery else queries
    real_queries, real_gallery = (each.rows(each.identities >= 0, CPUS[0]) for each in (queries, gallery))
    pool = torch.cat([real_queries.features, real_gallery.features]) if has_gallery else real_queries.features
    expected = dense_reranking(pool, *settings)[: len(real_queries.features), -len(real_gallery.features) :]

    reranked = reranking.Reranked(queries, gallery, CPUS, reranking.Reranking(*settings))
    actual = reranked((queries.identities >= 0).nonzero()[:, 0])[:, gallery.identities >= 0]
    torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=0)
    one_hot = torch.eye(len(real_gallery.features), dtype=torch.float64)  # so that a product is minus the distance
    literal = literal_retrieval(Embedded(-expected, *real_queries[1:]), Embedded(one_hot, *real_gallery[1:]))
    assert list(retrieve(queries, gallery, CPUS, reranked)[0].values())[:7] == pytest.approx(literal[:7])


def test_reranking_takes_no_more_memory_for_identical_images():
    torch.manual_seed(0)
    identities, largest = torch.arange(2000) // 25, []
    features = F.normalize(torch.randn(80, 32)[identities] + 0.1 * torch.randn(2000, 32))
    for identical in (0, 1000):
        features[:identical] = features[0].clone()
        images = Embedded(features, identities, torch.arange(2000))
        reranked = reranking.Reranked(images, images, CPUS, reranking.Reranking())
        with Largest() as tensors:
            reranked(torch.arange(500))
        largest.append(tensors.size)
    assert largest[1] <= largest[0]


def test_the_flags_of_reranking(flags, smooth, faces, tmp_path):
    run_train(*flags, *smooth, "--max_steps", 4)
    model = ["--checkpoint", tmp_path / "run", "--num_workers", 0]
    call(embed, *model, "--data_path", faces / "val", "--out", tmp_path / "e.npz")
    model += ["--val_path", faces / "val", "--json", tmp_path / "scores.json"]
    call(evaluate, *model, "--rerank", "--rerank_k1", 4, "--rerank_k2", 2, "--rerank_lambda", 0.5)
    distances = dense_reranking(torch.from_numpy(np.load(tmp_path / "e.npz")["embeddings"]), 4, 2, 0.5)
    labels = torch.arange(20) // 4, torch.arange(20)
    literal = literal_retrieval(Embedded(-distances, *labels), Embedded(torch.eye(20).double(), *labels))
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["map"] == pytest.approx(literal[3], abs=1e-6)
    assert "k1 4, k2 2 and lambda 0.5" in scores["protocol"]
    for more, message in [
        (["--rerank_k1", 4], "settings of --rerank: add that flag"),
        (["--rerank", "--rerank_k2", 0], "--rerank_k2 0.*from 1 to 200"),
        (["--rerank", "--rerank_lambda", 2], "--rerank_lambda 2"),
    ]:
        with refused(message):
            call(evaluate, *model, *more)
