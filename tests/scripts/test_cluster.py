"""tools/cluster.py: its parts against SciPy and the definitions, and the command on piles of every kind."""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from browser import data_of
from gallery_helpers import names_of, table
from helpers import call, refused, run_train
from photo_helpers import HALVES, features_of, photo_with, write_blocks, write_detector, write_model
from scipy.cluster.hierarchy import fcluster, linkage
from scoring_helpers import CPUS, Largest

import embed
import identify
from data import open_training_set
from data.alignment import TEMPLATE
from tools import cluster, search
from tools.clustering import grouping
from tools.clustering.labelled import sample_of
from tools.clustering.scores import Trial
from tools.clustering.thresholds import choose_thresholds

pytest.importorskip("onnxruntime")
MODEL = ["--checkpoint", "model.onnx", *HALVES, "--gpus", "cpu", "--num_workers", 0]
BY_HAND = ["--link_threshold", 0.7, "--merge_threshold", 0.65]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_blocks(folder / "labelled", range(100, 124), range(5))
    return write_model(folder / "model.onnx"), write_detector(folder / "detector.onnx", "yunet"), folder / "labelled"


@pytest.fixture(autouse=True)
def here(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in files:
        Path(path.name).symlink_to(path)


def run_cluster(*flags):
    """Each image's label."""
    shutil.rmtree("out", ignore_errors=True)
    call(cluster, *MODEL, "--data_path", "pile", "--out", "out", *flags)
    return {Path(row["path"]).relative_to(Path.cwd()): row["label"] for row in table("out/labels.csv")}


def record():
    return json.loads(Path("out/cluster.json").read_text())


def partition(labels):
    return {frozenset(place for place, each in enumerate(labels) if each == label) for label in set(labels)}


def around_centers(count, identities, spread, seed):
    torch.manual_seed(seed)
    labels = torch.randint(identities, (count,))
    centers = F.normalize(torch.randn(identities, 16))
    return F.normalize(centers[labels] + spread * torch.randn(count, 16)), labels.unique(return_inverse=True)[1].numpy()


@pytest.mark.parametrize("seed", range(4))
def test_merging_is_scipy_s_average_linkage(seed):
    vectors, _ = around_centers(200, 30, 0.2, seed)
    vectors[-20:] = vectors[:5].repeat(4, 1)  # ties
    tree, singles = linkage(vectors.double().numpy(), "average", "cosine"), np.arange(200)
    merges = grouping.average_linkage(vectors, singles, 0.1, CPUS)
    for threshold in (0.1, 0.3, 0.5, 0.8):
        expected = fcluster(tree, 1 - threshold, "distance")
        assert partition(merges.applied(singles, threshold)) == partition(expected)
    start = merges.applied(singles, 0.6)  # groups of several sizes
    later = grouping.average_linkage(vectors, start, 0.3, CPUS).applied(start, 0.3)
    assert partition(later) == partition(fcluster(tree, 0.7, "distance"))


def test_links_lead_to_the_closest_and_to_mutual_neighbours():
    vectors, _ = around_centers(90, 4, 0.3, 0)
    nearest = (vectors @ vectors.T).fill_diagonal_(-2).topk(15).indices.tolist()
    links = grouping.find_links(vectors, CPUS)
    found = [set(others[cosines.isfinite()].tolist()) for others, cosines in zip(*links, strict=True)]
    assert found == [
        {other for other in nearest[own] if own in nearest[other]} | {*nearest[own][:5]} for own in range(90)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_follow_their_definitions(seed):
    draw = np.random.default_rng(seed)
    labels, sightings = draw.integers(6, size=(2, 60))
    groups = np.where(draw.random(60) < 0.7, labels, draw.integers(9, size=60))
    for views in (np.arange(60), sightings):
        pairs = Counter(
            (labels[a] == labels[b], groups[a] == groups[b])
            for a, b in itertools.combinations(range(60), 2)
            if (labels[a], views[a]) != (labels[b], views[b])
        )
        precision, recall = (pairs[1, 1] / (pairs[1, 1] + pairs[wrong]) for wrong in [(0, 1), (1, 0)])
        assert Trial(labels, views, 0).f_among_labelled(groups) == pytest.approx(2 / (1 / precision + 1 / recall))
    precision = np.mean([np.mean(labels[groups == groups[i]] == labels[i]) for i in range(60)])
    recall = np.mean([np.mean(groups[labels == labels[i]] == groups[i]) for i in range(60)])
    assert Trial(labels, np.arange(60), 0).bcubed_f(groups) == pytest.approx(2 / (1 / precision + 1 / recall))


def test_a_few_labelled_identities_give_thresholds_that_suit_a_large_pile():
    (pile, truth), (labelled, labels) = around_centers(2000, 250, 0.12, 0), around_centers(80, 10, 0.12, 1)
    trial, score = Trial(labels, np.arange(80), 2000), Trial(truth, np.arange(2000), 0).f_among_labelled
    choice = choose_thresholds(pile, labelled, trial, CPUS)
    groups = grouping.group(pile, choice.link, choice.merge, CPUS)
    best = max(score(grouping.group(pile, link, merge, CPUS)) for link in (0.6, 0.8) for merge in (0.6, 0.7, 0.8))
    assert score(groups) > best - 0.03
    low, high = choice.individuals(np.bincount(groups))
    assert 150 < low <= truth.max() + 1 <= high < 400


@pytest.mark.parametrize("overlap", [False, True])
def test_labelled_identities_with_many_images_suit_a_pile_that_has_few_of_each(overlap):
    torch.manual_seed(0)
    centers, truth, labels = F.normalize(torch.randn(430, 16)), torch.randint(400, (600,)), torch.arange(30).repeat(20)
    people = truth, labels + (0 if overlap else 400)
    pile, labelled = (F.normalize(centers[each] + 0.12 * torch.randn(600, 16)) for each in people)
    choice = choose_thresholds(pile, labelled, Trial(labels.numpy(), np.arange(600), 600), CPUS)
    groups = grouping.group(pile, choice.link, choice.merge, CPUS)
    score = Trial(truth.numpy(), np.arange(600), 0).f_among_labelled
    assert score(groups) > max(score(grouping.group(pile, x, x, CPUS)) for x in (0.65, 0.7, 0.75, 0.8)) - 0.08
    assert choice.f_of_the_pile() == pytest.approx(score(groups), abs=0.15)
    low, high = choice.individuals(np.bincount(groups))
    assert low <= len(truth.unique()) <= high


def test_no_tensor_grows_with_the_square_of_the_images(monkeypatch):
    monkeypatch.setattr(search, "QUERIES_AT_ONCE", 300)
    monkeypatch.setitem(search.TILE, "cpu", 300 * 300)
    with Largest() as largest:
        grouping.group(around_centers(3000, 1500, 0.1, 0)[0], 0.9, 0.7, CPUS[:1])
    assert largest.size <= 3000 * 15 * 15


def test_a_large_labelled_set_is_sampled_by_whole_identities():
    labels = np.random.default_rng(0).permutation(np.arange(3000).repeat([1, 3, 90] * 1000))
    sizes = Counter(Counter(labels[sample_of(labels)].tolist()).values())
    assert sum(size * count for size, count in sizes.items()) == 4000
    assert sizes.total() - sizes[3] - sizes[40] <= 1  # the last may be cut short


def test_the_groups_are_the_individuals_and_a_set_wherever_it_lies(capsys, flags):
    pile = write_blocks(Path("pile"), range(10), range(6))
    Path("pile/p3/broken.png").write_text("no image")
    labels = run_cluster("--val_path", "labelled")
    assert partition([labels[path] for path in pile]) == partition(names_of(pile))
    assert record()["individuals"][0] <= 10 <= record()["individuals"][1] < 13
    assert (record()["pairwise_f"], record()["bcubed_f"]) == (1, 1)
    assert [(row["path"], row["set"]) for row in table("out/damaged.csv")] == [("pile/p3/broken.png", "pile")]
    out, err = capsys.readouterr()
    assert "can't be read, and are not counted: 1" in out
    assert "warning" not in err
    assert run_cluster(*out.split("thresholds: ")[1].split()[:4]) == labels
    Path("far/away").mkdir(parents=True)
    run_train(*flags, "--data_path", shutil.move("out/labels.csv", "far/away"), "--max_steps", 1)
    assert len(Path("run/classes.jsonl").read_text().splitlines()) == 10


def test_a_weak_model_is_the_first_thing_said(capsys):
    write_blocks(Path("pile"), range(30), range(5), noise=150)
    write_blocks(Path("noisy"), range(50, 60), range(5), noise=150)
    run_cluster("--val_path", "noisy")
    assert "too weak" in capsys.readouterr().err.splitlines()[0]
    weak, few = data_of("out/index.html")["warnings"]
    assert "too weak" in weak
    assert "only 10 identities" in few


@pytest.mark.parametrize("gallery", ["known", "known.npz"])
def test_groups_take_the_gallery_s_names(gallery):
    pile = write_blocks(Path("pile"), range(6), range(1, 5))
    write_blocks(Path("known"), [1, 4, 9], [0], name={1: "=Ada", 4: "NA", 9: "absent"}.get)
    call(identify, *MODEL, "--gallery", "known", "--save", "known.npz")
    run_cluster("--val_path", "labelled", "--gallery", gallery)
    data = open_training_set(Path("out/labels.csv"))
    names = [data.class_names[label] for label in data.labels]
    assert partition(names) == partition(names_of(pile))
    assert [name[:4] for name in names[::4]] == ["new-", "=Ada", "new-", "new-", "NA", "new-"]
    assert record()["groups"] == 6


@pytest.mark.parametrize(("saved", "is_named"), [([], False), (["--threshold", -0.9], True)])
def test_loose_links_give_no_stranger_a_name_unless_the_gallery_s_threshold_does(saved, is_named):
    write_blocks(Path("pile"), [0], range(3))
    write_blocks(Path("known"), [1], [0])
    call(identify, *MODEL, "--gallery", "known", *saved, "--save", "g.npz")
    labels = run_cluster("--link_threshold", -1, "--merge_threshold", 0.7, "--gallery", "g.npz")
    assert [label == "p1" for label in labels.values()] == [is_named] * 3


def test_two_piles_share_no_generated_name():
    write_blocks(Path("pile"), range(3), range(3))
    first = set(run_cluster(*BY_HAND).values())
    write_blocks(Path("other"), range(3, 6), range(3))
    assert not first & set(run_cluster(*BY_HAND, "--data_path", "other").values())


@pytest.mark.parametrize("thresholds", [BY_HAND, ["--val_path", "labelled"]])
@pytest.mark.parametrize("copies", [1, 2, 50])
def test_one_image_or_only_its_copies_are_one_group(copies, thresholds):
    (path,) = write_blocks(Path("pile"), [0], [0])
    for number in range(1, copies):
        shutil.copy(path, f"pile/{number}.png")
    labels = run_cluster(*thresholds)
    assert (len(labels), len(set(labels.values()))) == (copies, 1)
    assert record().get("individuals", [1, 1]) == [1, 1]


def test_every_face_is_a_row_whose_landmarks_align_it():
    for shot in range(3):
        photo_with([(0, 30 + 9 * shot, 40, 90), (1, 300, 200 - 9 * shot, 120)], path=Path(f"pile/{shot}.png"))
    photo_with([], path=Path("pile/landscape.png"))
    run_cluster("--detector", "detector.onnx", "--link_threshold", 0.95, "--merge_threshold", 0.95)
    rows = table("out/labels.csv")
    assert list(rows[0]) == ["path", "label", "box_xyxy", "landmarks"]
    assert partition([row["label"] for row in rows]) == partition([0, 1] * 3)
    assert [row["path"] for row in table("out/passed_over.csv")] == ["pile/landscape.png"]
    vectors = []
    for source, detector in [
        ("pile", "detector.onnx"),
        ("out/labels.csv", "detector.onnx"),
        ("out/labels.csv", "none"),
    ]:
        call(embed, *MODEL, "--data_path", source, "--detector", detector, "--out", "e.npz")
        vectors.append(np.load("e.npz")["embeddings"])
        np.testing.assert_allclose(vectors[-1], vectors[0], atol=0.02)
    assert (vectors[2] * features_of([1, 0] * 3)).sum(1).min() > 0.98
    shutil.copy("out/labels.csv", "first.csv")
    run_cluster(*BY_HAND, "--data_path", "first.csv")
    assert [row["landmarks"] for row in table("out/labels.csv")] == [row["landmarks"] for row in rows]


def test_a_table_s_landmarks_turn_a_face_upright():
    photo_with([(3, 100, 50, 112)]).rotate(180).save("turned.png")
    points = ([639, 479] - (TEMPLATE + np.array([100, 50]))).flatten().tolist()
    Path("t.csv").write_text(f'path,landmarks\nturned.png,"{points}"')
    call(embed, *MODEL, "--data_path", "t.csv", "--out", "e.npz")
    assert np.load("e.npz")["embeddings"][0] @ features_of([3])[0] > 0.98
    Path("t.csv").write_text(f'path,landmarks\nturned.png,"{points[:6]}"')
    with refused("line 2: .* is not five landmarks"):
        call(embed, *MODEL, "--data_path", "t.csv", "--out", "e.npz")


def test_the_labelled_identities_are_unseen_ones(flags, faces, market, capsys):
    run_train(*flags, "--hold_out", 3, "--max_steps", 2)
    common = ["--checkpoint", "run", "--data_path", faces / "val", "--out", "out", "--gpus", "cpu", "--num_workers", 0]
    for more, count in [([], 3), (["--val_path", faces / "train"], 3), (["--val_path", market], 5)]:
        call(cluster, *common, *more)
        shutil.rmtree("out")
        assert f"\n{count} labelled identities in" in capsys.readouterr().out
    run_train(*flags, "--max_steps", 1, "--out_dir", "all")
    with refused("was trained on its identities"):
        call(cluster, *common, "--checkpoint", "all", "--val_path", faces / "train")


def test_refusals():
    paths = write_blocks(Path("pile"), range(2), range(2))
    Path("empty").mkdir()
    Path("broken").mkdir()
    Path("broken/0.png").touch()
    Path("pairs.csv").write_text(f"a,b,same\n{paths[0]},{paths[1]},1\n{paths[0]},{paths[2]},0\n")
    write_blocks(Path("one"), [7], range(3))
    Path("mine").mkdir()
    Path("mine/labels.csv").write_text("mine")
    for flags, message in [
        ([], "name some by --val_path, or set both"),
        (BY_HAND[:2], "name some by --val_path, or set both"),
        ([*BY_HAND, "--link_threshold", 70], "must be a cosine"),
        ([*BY_HAND, "--data_path", "empty"], "empty .*no image"),
        ([*BY_HAND, "--data_path", "broken"], "no image that can be read"),
        ([*BY_HAND, "--out", "mine"], "already holds labels.csv"),
        (["--val_path", "pairs.csv"], "pairs"),
        (["--val_path", "one"], "two"),
    ]:
        with refused(message):
            run_cluster(*flags)
    run_cluster(*BY_HAND)
    with refused("--out out already holds"):  # whose labels.csv may have been reviewed
        call(cluster, *MODEL, *BY_HAND, "--data_path", "pile", "--out", "out")
