"""The groups of tools.cluster beside Infomap's and DBSCAN's; or without --checkpoint, its time and memory."""

import argparse
import multiprocessing
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Columns, open_validation_set
from data.images import ImageFiles
from data.sets import Labelled, Names, QueryGallery
from tools.clustering.catalogue import Catalogue
from tools.clustering.doubts import Doubts
from tools.clustering.grouping import NEIGHBOURS, Devices, group
from tools.clustering.labelled import MOST_IMAGES
from tools.clustering.scores import Trial, places_within
from tools.clustering.thresholds import choose_thresholds
from tools.identifying.rows import Rows
from tools.loading.model import Embeddings, load_model
from tools.search import ClassSearch
from utils.devices import parse_devices

from .measure import forget_peak, hardware, markdown, peak_mib, seconds

Peer = Callable[[Tensor], Callable[[float], np.ndarray]]  # vectors -> a threshold -> their groups


def infomap(vectors: Tensor) -> Callable[[float], np.ndarray]:
    """On each image's 15 nearest, with directed links above the threshold, as in face-cluster-by-infomap."""
    from infomap import Infomap

    cosines, others = (vectors @ vectors.T).fill_diagonal_(-1).topk(NEIGHBOURS)

    def groups(threshold: float) -> np.ndarray:
        network, labels, kept = (
            Infomap("--two-level --directed --silent"),
            -1 - np.arange(len(vectors)),
            cosines >= threshold,
        )
        if kept.any():
            network.add_links(
                zip(kept.nonzero()[:, 0].tolist(), others[kept].tolist(), cosines[kept].tolist(), strict=True)
            )
            modules = network.run().modules()
            labels[list(modules)] = list(modules.values())
        return np.unique(labels, return_inverse=True)[1]

    return groups


def dbscan(vectors: Tensor, least: int) -> Callable[[float], np.ndarray]:
    from sklearn.cluster import DBSCAN

    distances = (1 - vectors @ vectors.T).clamp(min=0).numpy()

    def groups(threshold: float) -> np.ndarray:
        labels = DBSCAN(1 - threshold, min_samples=least, metric="precomputed").fit_predict(distances)
        return np.unique(np.where(labels < 0, -1 - np.arange(len(labels)), labels), return_inverse=True)[1]

    return groups


def by_a_peer(settings: list[Peer], pile: Tensor, labelled: Tensor, trial: Trial) -> np.ndarray:
    """Its setting and its threshold are chosen as ours are, by the labelled images amid the pile."""
    trials = [peer(torch.cat([labelled, pile])) for peer in settings]
    grid = [(number, threshold) for number in range(len(settings)) for threshold in np.arange(0.3, 0.97, 0.02)]
    number, threshold = max(grid, key=lambda each: trial.f_among_strangers(trials[each[0]](each[1])))
    return settings[number](pile)(threshold)


def quality(args: argparse.Namespace, devices: Devices) -> list[dict]:
    data = open_validation_set(args.val_path)
    assert isinstance(data, Labelled | QueryGallery)
    found = load_model(args.checkpoint, gpus=args.gpus).embed_set(data.images, data.columns)
    identities, rows = np.unique(data.labels), list[dict]()
    for count, most in ((len(identities) // 2, None), (30, None), (30, 3)):
        results = []
        for seed in range(args.cuts):
            order = np.random.default_rng(seed).permutation(identities)
            is_labelled, in_pile = np.isin(data.labels, order[:count]), np.isin(data.labels, order[len(order) // 2 :])
            if most:  # each individual of the pile keeps from one to that many images
                draw = np.random.default_rng(seed)
                limits = draw.integers(1, most + 1, data.labels.max() + 1)[data.labels]
                in_pile &= places_within(data.labels, draw.random(len(limits))) < limits
            pile, labelled = (torch.from_numpy(found.embeddings[each]) for each in (in_pile, is_labelled))
            trial, truth = (_trial(data.labels[each], len(pile)) for each in (is_labelled, in_pile))
            choice = choose_thresholds(pile, labelled, trial, devices)
            ours = group(pile, choice.link, choice.merge, devices)
            peers: list[list[Peer]] = [[infomap], [lambda x: dbscan(x, 2), lambda x: dbscan(x, 4)]]
            scores = map(truth.f_among_labelled, [ours, *(by_a_peer(each, pile, labelled, trial) for each in peers)])
            low, high = choice.individuals(np.bincount(ours))
            results.append([*scores, choice.f_of_the_pile(), low, high, low <= truth.labels.max() + 1 <= high])
        titles = "shardhead", "Infomap", "DBSCAN", "our estimate", "individuals from", "to", "share that hold"
        sizes = {
            "labelled": count,
            "in the pile": len(identities) - len(identities) // 2,
            "images each": f"1 to {most}" if most else "all",
        }
        rows.append(sizes | dict(zip(titles, np.mean(results, 0).tolist(), strict=True)))
    return rows


def _trial(labels: np.ndarray, pile_size: int) -> Trial:
    return Trial(np.unique(labels, return_inverse=True)[1], np.arange(len(labels)), pile_size)


def made_up(count: int, feature_dim: int, seed: int) -> tuple[Tensor, np.ndarray]:
    """Identities with a long tail of sizes, in families of lookalikes, and images of varying quality."""
    torch.manual_seed(seed)
    labels = np.arange(count).repeat(np.random.default_rng(seed).lognormal(1.5, 1.2, count).astype(int) + 1)[:count]
    families = torch.randn(1 + labels.max() // 20, feature_dim).repeat_interleave(20, 0)
    centers, vectors = F.normalize(0.7 * families + torch.randn_like(families)), torch.randn(count, feature_dim)
    labels = np.random.default_rng(seed).permutation(labels)
    for rows, own in zip(vectors.split(4096), torch.from_numpy(labels).split(4096), strict=True):
        F.normalize(F.normalize(rows) * (0.6 + 2 * torch.rand(len(rows), 1)) + centers[own], out=rows)
    return vectors, labels


def speed(args: argparse.Namespace, count: int) -> dict:
    """All that tools.cluster does between embedding and drawing, beside one search for each vector's neighbours."""
    devices, (pile, labels) = parse_devices(args.gpus), made_up(count, args.feature_dim, 0)
    (labelled, theirs), before = made_up(MOST_IMAGES, args.feature_dim, 1), forget_peak()
    images = ImageFiles("", Names.of(range(count)))
    found, results = Embeddings(pile.numpy(), np.arange(count), np.zeros((count, 4), np.int32), None, {}), []

    def grouping() -> None:
        link, merge, *_ = choose_thresholds(pile, labelled, _trial(theirs, count), devices)
        results.append(Catalogue(images, Columns(), found, Rows.none(args.feature_dim), devices))
        results[0].label(link, merge, merge)

    def searching() -> None:
        for block in pile.split(16384):
            ClassSearch(pile, devices).nearest(block, NEIGHBOURS + 1)

    took, memory = seconds(grouping, devices), peak_mib(devices) - before
    cases = seconds(lambda: [list(each) for each in Doubts(results[0]).review(500).cases.values()], devices)
    search, again, once_more = (seconds(each, devices) for each in (searching, grouping, searching))
    took, search = min(took, again), min(search, once_more)
    times = {"search, s": search, "grouping, s": took, "times the search": took / search, "the page's cases, s": cases}
    score = _trial(labels, count).f_among_labelled(results[0].labels)
    return {"vectors": count, **times, "MiB beyond the vectors": memory, "pairwise F": score}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--gpus", help="all GPUs if there are any, and else the CPU")
    parser.add_argument("--checkpoint", help="a model that has not seen --val_path")
    parser.add_argument("--val_path", type=Path, help="half of its identities are the pile")
    parser.add_argument("--cuts", type=int, default=5, help="random halves; the table has their means")
    parser.add_argument("--vectors", type=int, nargs="+", default=[50_000, 100_000, 200_000], help="for the times")
    parser.add_argument("--feature_dim", type=int, default=512, help="D")
    args = parser.parse_args()
    print(hardware(devices := parse_devices(args.gpus)), end="\n\n")
    if args.checkpoint:
        print(markdown(quality(args, devices)))
        return
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # a fresh heap for each size
        print(markdown([pool.apply(speed, (args, count)) for count in args.vectors]))


if __name__ == "__main__":
    main()
