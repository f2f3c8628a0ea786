"""A gallery's search beside the bare matrix product and faiss's exact search, and its memory beyond the gallery."""

import argparse
import multiprocessing
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tools.search import ClassSearch, matrix_product
from utils.devices import parse_devices, tf32

from .measure import forget_peak, hardware, markdown, peak_mib, seconds


def unit_vectors(count: int, feature_dim: int, seed: int) -> Tensor:
    vectors = torch.randn(count, feature_dim, generator=torch.Generator().manual_seed(seed))
    for rows in vectors.split(4096):
        F.normalize(rows, out=rows)
    return vectors


def starts_of(vectors: int, most_images: int) -> np.ndarray:
    """Of identities with 1 to `most_images` images, in a gallery's order."""
    sizes = np.random.default_rng(0).integers(1, most_images + 1, vectors)
    sizes = sizes[sizes.cumsum() <= vectors]
    sizes = np.sort(np.concatenate([sizes, np.ones(vectors - sizes.sum(), int)]))
    return np.concatenate([[0], sizes.cumsum()])


def bare_product(search: ClassSearch, queries: Tensor, rows: int, is_ours: bool) -> Callable[[], None]:
    """In tiles of that many rows, with nothing kept: by the search's own kernel, or by `mm` into one buffer."""
    copies = [queries.to(share.vectors.device) for share in search.shares]
    buffers = [x.new_empty(rows, len(x)) for x in copies]

    def run() -> None:
        for share, x, buffer in zip(search.shares, copies, buffers, strict=True):
            for tile in share.vectors.split(rows):
                if is_ours:
                    matrix_product(tile, x)
                else:
                    torch.mm(tile, x.T, out=buffer[: len(tile)])

    return run


def timings(args: argparse.Namespace) -> list[dict]:
    """The contenders take turns, so that a slow spell of the machine meets all of them."""
    import faiss

    devices = parse_devices(args.gpus)
    gallery, queries = unit_vectors(args.vectors, args.feature_dim, 0), unit_vectors(args.queries, args.feature_dim, 1)
    singles, several = (ClassSearch(gallery, devices, starts_of(args.vectors, most)) for most in (1, 20))
    index = faiss.IndexFlatIP(args.feature_dim)
    index.add(gallery.numpy())
    faiss.omp_set_num_threads(torch.get_num_threads())
    found: dict[str, Any] = {}
    products = {str(way): bare_product(singles, queries, *way) for way in product((1024, 4096, 16384), (False, True))}
    searches: dict[str, Callable[[], object]] = {
        "shardhead, one image for each identity": lambda: found.update(ours=singles.nearest(queries, args.k)[0]),
        "shardhead, 1 to 20 images for each": lambda: several.nearest(queries, args.k),
        f"faiss {faiss.__version__}, on the CPU": lambda: found.update(faiss=index.search(queries.numpy(), args.k)[0]),
    }
    with tf32(False):
        rounds = [
            {name: seconds(run, devices) for name, run in (products | searches).items()} for _ in range(args.rounds)
        ]
    np.testing.assert_allclose(found["ours"], found["faiss"], atol=1e-5)
    fastest = {name: min(each[name] for each in rounds) for name in rounds[0]}
    bare = min(fastest[name] for name in products)
    times = {"the bare matrix product, in its best kernel and tiles": bare} | {name: fastest[name] for name in searches}
    return [{"search": name, "s": took, "times the product": took / bare} for name, took in times.items()]


def memory(args: argparse.Namespace, vectors: int, most_images: int) -> float:
    """MiB by which the peak exceeds the gallery."""
    devices = parse_devices(args.gpus)
    gallery, queries = unit_vectors(vectors, args.feature_dim, 0), unit_vectors(args.queries, args.feature_dim, 1)
    starts, before = starts_of(vectors, most_images), forget_peak()
    search = ClassSearch(gallery, devices, starts)
    if devices[0].type == "cuda":
        before = max(map(torch.cuda.memory_allocated, devices)) / 2**20
    search.nearest(queries, args.k)
    return peak_mib(devices) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--gpus", help="all GPUs if there are any, and else the CPU")
    parser.add_argument("--vectors", type=int, default=1_000_000, help="in the gallery")
    parser.add_argument("--queries", type=int, default=1000, help="that search it")
    parser.add_argument("--feature_dim", type=int, default=512, help="D")
    parser.add_argument("--k", type=int, default=5, help="candidates for each query")
    parser.add_argument("--rounds", type=int, default=3, help="the fastest of them counts")
    args = parser.parse_args()
    print(hardware(parse_devices(args.gpus)), markdown(timings(args)), sep="\n\n", flush=True)

    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # a fresh heap for each figure
        for vectors in (args.vectors // 4, args.vectors, 2 * args.vectors):
            single, several = (pool.apply(memory, (args, vectors, most)) for most in (1, 20))
            rows.append({"vectors": vectors, "MiB beyond them, one image each": single, "1 to 20 images": several})
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
