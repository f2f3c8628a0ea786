"""Re-ranking at MSMT17's size, and IJB-C's 15 million pairs of templates, on made-up features."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

import data
from tools.evaluating.reranking import Reranked, Reranking
from utils.evaluation.retrieval import Embedded, retrieve
from utils.evaluation.verification import template_scores

from .data_path import CPU, seconds
from .measure import forget_peak, hardware, markdown, peak_mib


def around(centers: torch.Tensor, identities: torch.Tensor) -> torch.Tensor:
    features = torch.randn(len(identities), centers.shape[1]).mul_(1.8)
    for rows, chosen in zip(features.split(4096), identities.split(4096), strict=True):
        F.normalize(rows.add_(centers[chosen]), out=rows)
    return features


def reranking(feature_dim: int) -> dict:
    centers = torch.randn(3060, feature_dim)
    identities = [torch.randint(3060, (count,)) for count in (11_659, 82_161)]
    queries, gallery = (Embedded(around(centers, each), each, torch.randint(15, each.shape)) for each in identities)
    forget_peak()
    took = seconds(lambda: retrieve(queries, gallery, CPU, Reranked(queries, gallery, CPU, Reranking())))
    return {"re-ranking": "11,659 x 82,161", "s": took, "peak of the process, GB": peak_mib(CPU) * 2**20 / 1e9}


def templates(feature_dim: int) -> dict:
    draw, images, count = np.random.default_rng(0), 469_375, 23_124
    of_image, person = np.arange(images) % count, np.arange(count) % 3531
    pairs = np.column_stack([draw.integers(3531, size=15_000_000), draw.integers(3531, count, size=15_000_000)])
    weights, media, same = draw.random(images), draw.integers(5, size=images), np.equal(*person[pairs].T)
    ijb = data.Templates(data.builtin_validation_set().images, weights, of_image, media, pairs.astype(np.int32), same)
    features = around(torch.randn(3531, feature_dim), torch.from_numpy(person[of_image]))
    return {"pairs of templates": len(pairs), "s": seconds(lambda: template_scores(ijb, features))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--feature_dim", type=int, default=512, help="D")
    args = parser.parse_args()
    print(hardware(CPU))
    for part in (reranking, templates):
        print(f"\n{markdown([part(args.feature_dim)])}", flush=True)


if __name__ == "__main__":
    main()
