"""A gallery's search and the open-set scores on the CUDA path."""

import json

import pytest
import torch
from gallery_helpers import (
    assert_dense_matches,
    cosines,
    dense_open_set,
    matches_in,
    names_of,
    random_classes,
    table,
    threshold_of,
    write_people,
)
from helpers import call, refused, run_train
from photo_helpers import photo_with, write_detector
from scoring_helpers import random_set

import identify
from embed import load_model
from identify import Gallery
from tools import cluster, search
from utils.evaluation import retrieval
from utils.evaluation.open_set import open_set_scores


@pytest.mark.parametrize("count", [1, 4])
def test_names_candidates_and_thresholds_equal_the_dense_reference(count, flags, gpus, tmp_path):
    run_train(*flags, "--gpus", "cpu", "--loss", "softmax", "--num_epochs", 10)  # so that no cosines tie
    for number in range(9):
        known = write_people(tmp_path / "known", [number], range(1 + number % 4))
    others = write_people(tmp_path / "others", range(10, 15), range(4))
    devices = ",".join(str(gpu.index) for gpu in gpus[: -count - 1 : -1])
    source = ["--checkpoint", tmp_path / "run", "--gpus", devices, "--num_workers", 0, "--out", tmp_path / "out"]
    sets = ["--gallery", tmp_path / "known", "--strangers", tmp_path / "others", "--query", tmp_path / "others"]
    call(identify, *source, *sets, "--fpir", 0.25, "--save", tmp_path / "g.npz")

    model = load_model(tmp_path / "run", gpus=devices, num_workers=0)
    threshold, matches = (
        json.loads((tmp_path / "out/identify.json").read_text())["threshold"],
        matches_in(tmp_path / "out", 5),
    )
    assert threshold == threshold_of(model, others, known, 0.25)
    assert_dense_matches(matches, cosines(model, others, known), names_of(known), 5, threshold)
    assert sum(name is not None for name, _, _ in matches) == 5
    assert Gallery.load(tmp_path / "g.npz", load_model(tmp_path / "run", gpus="cpu")).threshold == threshold
    gallery = Gallery(model)
    gallery.add(known, names_of(known))
    gallery.calibrate(0.25)
    assert gallery.threshold == threshold_of(model, known, known, 0.25)


def test_the_faces_of_photos_get_the_cpu_s_embeddings_also_with_blue_first(flags, smooth, gpus, tmp_path):
    pytest.importorskip("onnxruntime")
    run_train(*flags, *smooth, "--gpus", "cpu", "--max_steps", 1)
    photos = [tmp_path / f"{number}.png" for number in range(10)]
    for number, path in enumerate(photos):
        photo_with([(number + n, 10 + 90 * n, 20, 60) for n in range(number % 3)], (200, 100), path)
    settings = {"detector": write_detector(tmp_path / "d.onnx", "yunet"), "batch_size": 4, "bgr": True}
    expected = load_model(tmp_path / "run", gpus="cpu", num_workers=0, **settings).embed_faces(photos)
    model = load_model(tmp_path / "run", gpus=[gpu.index for gpu in gpus], num_workers=2, **settings)
    found = model.embed_faces(photos)
    assert found.indices.tolist() == [1, 2, 2, 4, 5, 5, 7, 8, 8]
    torch.testing.assert_close(found.embeddings, expected.embeddings, atol=5e-3, rtol=0)
    gallery = Gallery(model)
    gallery.add([photos[1]], "ada")
    gallery.threshold = 0.999
    assert gallery.match(found.embeddings)[0].name == "ada"
    assert gallery.match(model.embed_faces(photos[:1]).embeddings) == []


def test_each_gpu_holds_its_share_and_a_tile_whatever_the_gallery_s_size(gpus, four_gpus, monkeypatch):
    monkeypatch.setitem(search.TILE, "cuda", 2**17)
    for gpu in gpus:  # cuBLAS takes its workspace at the first product
        torch.ones(8, 8, device=gpu) @ torch.ones(8, 8, device=gpu)
    beyond = []
    for count in (1500, 6000):
        vectors, starts, queries, by_class = random_classes([1] * 2 * count + [3] * count + [count], 256)
        before = [torch.cuda.memory_allocated(gpu) for gpu in gpus]
        found = search.ClassSearch(vectors, gpus, starts)
        shares = [torch.cuda.memory_allocated(gpu) - start for gpu, start in zip(gpus, before, strict=True)]
        assert shares == pytest.approx([vectors.nbytes / 4] * 4, abs=1024)
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        products, classes = found.nearest(queries, 3)
        beyond.append(max(torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu) for gpu in gpus))
        assert torch.equal(classes, by_class.topk(3).indices)
        torch.testing.assert_close(products, by_class.topk(3).values.float())
        del found
    assert beyond[1] <= beyond[0] < 2**21  # a tile is half a MiB


def test_the_search_does_without_tf32(gpus, monkeypatch):
    """Virtual GPUs don't round as TF32 does, so this looks at the setting."""
    torch.backends.cuda.matmul.allow_tf32 = True  # as in a script
    settings, mm = set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda *a, **k: settings.add(torch.backends.cuda.matmul.allow_tf32) or mm(*a, **k))
    vectors, starts, queries, _ = random_classes([1, 1, 2, 3], 5)
    search.ClassSearch(vectors, gpus, starts).nearest(queries, 2)
    assert settings == {False}
    assert torch.backends.cuda.matmul.allow_tf32


def test_open_set_scores(gpus, monkeypatch):
    monkeypatch.setattr(retrieval, "_QUERIES_AT_ONCE", 20)
    torch.manual_seed(0)
    centers = 3 * torch.randn(40, 8)
    queries, gallery = random_set(150, centers), random_set(130, centers[:30])
    scores = open_set_scores(retrieval.retrieve(queries, gallery, gpus))
    assert scores == pytest.approx(dense_open_set(queries, gallery), abs=5e-7)


def test_a_gallery_that_does_not_fit_is_refused_in_one_line(flags, gpus, tmp_path, monkeypatch):
    run_train(*flags, "--gpus", "cpu", "--max_steps", 1)
    gallery, known = (
        Gallery(load_model(tmp_path / "run", gpus=gpus[0].index)),
        write_people(tmp_path / "known", [0], [0]),
    )
    gallery.add(known, "ada")
    gallery.threshold = 0.5
    monkeypatch.setattr(search, "move", lambda _, device: torch.empty(2**42, device=device))
    with refused("vectors don't fit into the GPUs' free memory: free the GPUs, or name more --gpus"):
        gallery.identify(known)


def test_gpus_give_the_cpu_s_groups_and_its_threshold_across_sightings(flags, faces, gpus, tmp_path):
    run_train(*flags, "--gpus", "cpu", "--loss", "softmax", "--num_epochs", 10)
    pile = write_people(tmp_path / "pile", range(8), range(5))
    rows = [f"{path},{path.parent.name},{place // 7}" for place, path in enumerate(pile)]
    (tmp_path / "known.csv").write_text("\n".join(["path,label,sighting", *rows[::2]]))
    results = []
    for devices in ("cpu", ",".join(str(gpu.index) for gpu in gpus[:0:-1])):
        common = ["--checkpoint", tmp_path / "run", "--gpus", devices, "--num_workers", 0]
        out = tmp_path / devices
        common += ["--gallery", tmp_path / "known.csv", "--shared_names", "apart"]
        call(cluster, *common, "--data_path", tmp_path / "pile", "--val_path", faces / "val", "--out", out)
        call(identify, *common, "--fpir", 0.2, "--query", pile[0], "--out", tmp_path / "named")
        threshold = json.loads((tmp_path / "named/identify.json").read_text())["threshold"]
        results.append((table(out / "labels.csv"), threshold))
    assert results[1] == (results[0][0], pytest.approx(results[0][1], abs=1e-4))
    assert len({row["label"] for row in results[0][0]}) > 4
