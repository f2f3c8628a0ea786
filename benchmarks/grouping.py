"""The groups of tools.cluster beside Infomap's and DBSCAN's."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data import open_validation_set
from data.sets import Labelled, QueryGallery
from tools.clustering.grouping import NEIGHBOURS, Devices, group
from tools.clustering.scores import Trial, places_within
from tools.clustering.thresholds import choose_thresholds
from tools.loading.model import load_model
from utils.devices import parse_devices

from .measure import hardware, markdown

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--gpus", help="all GPUs if there are any, and else the CPU")
    parser.add_argument("--checkpoint", required=True, help="a model that has not seen --val_path")
    parser.add_argument("--val_path", type=Path, required=True, help="half of its identities are the pile")
    parser.add_argument("--cuts", type=int, default=5, help="random halves; the table has their means")
    args = parser.parse_args()
    print(hardware(devices := parse_devices(args.gpus)), end="\n\n")
    print(markdown(quality(args, devices)))


if __name__ == "__main__":
    main()
