"""The search for the nearest identities, and the open-set scores, against dense references."""

import pytest
import torch
import torch.nn.functional as F
from gallery_helpers import dense_open_set, dense_threshold, random_classes
from scoring_helpers import CPUS, Largest, random_set

from data import Labelled, QueryGallery
from heads import ShardedHead
from tools import search
from tools.evaluating.reranking import Reranking
from tools.search import ClassSearch
from utils.evaluation import retrieval
from utils.evaluation.open_set import open_set_scores, strangers_needed, threshold_at
from utils.evaluation.retrieval import Embedded, retrieve
from utils.evaluation.validation import score

SIZES = {
    "one image each": [1] * 1003,
    "in order": [1] * 400 + [2] * 350 + [3, 7, 7, 20],
    "in no order": [3, 1, 1, 4, 1, 5, 9, 2, 6] * 50,
    "larger than a tile and a shard": [1, 2, 5000, 1, 700],
}


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("tile_rows", [1, 333, 10**4])
@pytest.mark.parametrize("sizes", SIZES)
def test_the_nearest_different_classes(sizes, tile_rows, devices, monkeypatch):
    monkeypatch.setattr(search, "QUERIES_AT_ONCE", 20)
    monkeypatch.setitem(search.TILE, "cpu", 20 * tile_rows)
    vectors, starts, queries, by_class = random_classes(SIZES[sizes], 33)
    queries[0], by_class[0] = vectors[-1], torch.stack([(x @ vectors[-1]).max() for x in vectors.split(SIZES[sizes])])
    products, classes = ClassSearch(vectors, CPUS[:1] * devices, starts).nearest(queries, 4)
    assert torch.equal(classes, by_class.topk(4).indices)
    torch.testing.assert_close(products, by_class.topk(4).values.float())


def test_a_caller_s_autocast_does_not_reach_the_search():
    vectors, starts, queries, by_class = random_classes([1] * 20 + [3] * 20, 33)
    with torch.autocast("cpu"):
        products, _ = ClassSearch(vectors, CPUS, starts).nearest(queries, 4)
    torch.testing.assert_close(products, by_class.topk(4).values.float())


def test_the_head_finds_its_nearest_centres_when_they_all_lie_together():
    head, features = ShardedHead(8, 1001, ["cpu", "cpu"]), torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    for first in (0, 14, 496):  # inside one group, across two, and among those left over
        head.am_branches[0].weight.data[first : first + 5] = features[first % 6] + 0.01 * torch.randn(5, 8)
    expected = (F.normalize(features) @ F.normalize(torch.cat([each.weight for each in head.am_branches])).T).topk(5)
    assert torch.equal(head.topk(features, 5)[1], expected.indices)


@pytest.mark.parametrize(("sizes", "rows"), [([1] * 20_000, 400), ([5] * 4000, 400), ([10_000] * 2, 50)])
def test_no_tensor_grows_with_the_gallery(sizes, rows, monkeypatch):
    monkeypatch.setitem(search.TILE, "cpu", 500 * 400)
    vectors, starts, queries = (
        F.normalize(torch.randn(20_000, 2)),
        torch.tensor([0, *sizes]).cumsum(0),
        torch.randn(500, 2),
    )
    with Largest() as largest:
        ClassSearch(vectors, CPUS, starts.numpy()).nearest(queries, 2)
    assert largest.size == 500 * rows


@pytest.mark.parametrize(("fpir", "needed"), [(0.1, 10), (0.01, 100), (0.29, 4), (0.003, 334), (1e-5, 100_000)])
def test_the_fewest_strangers_for_a_rate(fpir, needed):
    assert strangers_needed(fpir) == needed


@pytest.mark.parametrize("fpir", [0.01, 0.05, 0.29, 0.57, 0.999])
def test_a_threshold_is_the_lowest_that_holds_even_among_ties(fpir):
    for best in (torch.linspace(0, 0.9, 100).double(), torch.linspace(0, 0.9, 100).round(decimals=1).double()):
        assert threshold_at(best, fpir) == pytest.approx(dense_threshold(best.tolist(), fpir) + 1e-6, abs=1e-9)


@pytest.mark.parametrize(("queries", "block"), [(9, 200), (70, 200), (150, 2**21)])
def test_open_set_scores(queries, block, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK", block)
    monkeypatch.setattr(retrieval, "_QUERIES_AT_ONCE", 3)  # so that some blocks have no match at all
    torch.manual_seed(queries)
    centers = 3 * torch.randn(40, 8)
    queries, gallery = random_set(queries, centers), random_set(130, centers[:30])
    assert open_set_scores(retrieve(queries, gallery, CPUS)) == pytest.approx(
        dense_open_set(queries, gallery), abs=5e-7
    )


@pytest.mark.parametrize("rerank", [None, Reranking()])
def test_both_kinds_of_set_get_them_from_the_plain_cosines(rerank):
    torch.manual_seed(0)
    features, identities, cameras, _ = random_set(240, 3 * torch.randn(30, 8))
    labelled = Embedded(features, identities + 1, torch.arange(240))
    parts = [Embedded(features[rows], identities[rows], cameras[rows]) for rows in (slice(120), slice(120, None))]
    for data, expected in [
        (Labelled(None, identities.numpy() + 1, range(31)), dense_open_set(labelled, labelled)),
        (QueryGallery(None, 120, identities.numpy(), cameras.numpy(), True), dense_open_set(*parts)),
    ]:
        scores = score(data, features, CPUS, rerank)[1]
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=5e-7)
        assert 0 < scores["tpir_at_fpir_1e-2"] < scores["tpir_at_fpir_1e-1"] < 1
