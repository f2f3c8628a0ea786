"""Time and peak memory of the head's step, beside the other ways to take it."""

import argparse
import importlib.util
import math
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from heads import HeadSGD, ShardedHead
from utils.devices import parse_devices
from utils.options import DTYPES

from .contenders import CONTENDERS, Problem
from .measure import PATIENCE_SECONDS, Step, hardware, markdown, measure, peak_mib

CANNOT_SAMPLE, ONLY_SAMPLES = ("CosFaceLoss", "linear_cross_entropy"), ("swapped-rows",)


def measure_alone(build: Callable[[Problem], Step], problem: Problem, repeats: int) -> dict[str, float]:
    """Runs in a process of its own, so that the peak is this contender's."""
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.optim.SGD([torch.zeros(1)]).step()  # the first optimiser imports 200 MiB of modules
    before = peak_mib(problem.devices)
    result = measure(build(problem), problem.devices, repeats) | {"peak MiB": peak_mib(problem.devices) - before}
    if "MiB read and written" in result:
        result["bytes a weight"] = 2**20 * result.pop("MiB read and written") / (problem.classes * problem.feature_dim)
    return result


def bytes_of_a_class(feature_dim: int, dtype: torch.dtype) -> int:
    head = ShardedHead(feature_dim, 1, ["cpu"], center_dtype=dtype)
    weight, optimizer = head.am_branches[0].weight, HeadSGD(head, 0.1, 0.9, momentum_dtype=dtype)
    return weight.nbytes + sum(state.nbytes for state in optimizer.state[weight].values())


def obstacle(name: str, problem: Problem) -> str | None:
    if name == "CosFaceLoss" and not importlib.util.find_spec("pytorch_metric_learning"):
        return "needs pytorch-metric-learning"
    if name == "linear_cross_entropy" and not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        return "needs a newer torch"
    if name in CANNOT_SAMPLE and problem.sample_rate < 1:
        return "cannot sample"
    whole = 4 if name.startswith("plain") else 2  # copies of the weights that sampling does not shrink
    copies = min(whole, CONTENDERS[name][1]) + max(0, CONTENDERS[name][1] - whole) * problem.sample_rate
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if problem.devices[0].type == "cpu" and copies * problem.classes * problem.feature_dim * 4 > 0.8 * memory:
        return "does not fit"  # a GPU says so itself, but the host would swap or kill the process
    return None


def fastest_variant(name: str, problem: Problem, repeats: int) -> dict:
    if reason := obstacle(name, problem):
        return {"note": reason}
    results = []
    for build in CONTENDERS[name][0]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                results.append(pool.submit(measure_alone, build, problem, repeats).result())
            except torch.OutOfMemoryError:
                continue
    return min(results, key=milliseconds, default={"note": "does not fit"})


def milliseconds(result: dict) -> float:
    return result.get("ms") or result.get("modelled ms", math.inf)


def compare(names: list[str], problem: Problem, repeats: int, rounds: int) -> list[dict]:
    """The contenders take turns, so that a slow minute of the machine does not fall on one alone."""
    best: dict[str, dict] = {}
    for name in names * rounds:
        if name in best and milliseconds(best[name]) > 1e3 * PATIENCE_SECONDS:
            continue
        row = {"classes": problem.classes, "head": name} | fastest_variant(name, problem, repeats)
        print(markdown([row]).splitlines()[-1], flush=True)
        best[name] = min(row, best.get(name, row), key=milliseconds)
    if floor := best.get("bare-products", {}).get("ms"):
        return [row | {"over the products": row["ms"] / floor} if "ms" in row else row for row in best.values()]
    return list(best.values())


def plot(rows: list[dict], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    time = "ms" if any("ms" in row for row in rows) else "modelled ms"
    for axes, column in zip(figure.subplots(1, 2), (time, "peak MiB"), strict=True):
        for name in dict.fromkeys(row["head"] for row in rows):
            points = [(row["classes"], row[column]) for row in rows if row["head"] == name and column in row]
            axes.loglog([x for x, _ in points], [y for _, y in points], marker="o", label=name)
        axes.set(xlabel="classes", ylabel=f"{column} of one step")
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--gpus", help="as in train.py")
    parser.add_argument("--classes", type=int, nargs="+", default=[20_000, 200_000, 2_000_000], help="sizes to try")
    parser.add_argument("--heads", nargs="+", choices=CONTENDERS, help="contenders; None is all that apply")
    parser.add_argument("--batch_size", type=int, default=512, help="B")
    parser.add_argument("--feature_dim", type=int, default=512, help="D")
    parser.add_argument("--precision", choices=DTYPES, default="fp32", help="autocast's dtype")
    parser.add_argument(
        "--loss", default="cosface", help="for our head; the others compute CosFace, or plain ones uniface"
    )
    parser.add_argument("--sample_rate", type=float, default=1.0, help="share of the classes in a step")
    parser.add_argument("--workspace_mib", type=float, help="for our head; None is as in train.py")
    parser.add_argument("--repeats", type=int, default=5, help="timings, of which the fastest counts")
    parser.add_argument("--rounds", type=int, default=1, help="turns for each contender, on a noisy machine")
    parser.add_argument("--plot", help="draw the table into this image (needs matplotlib)")
    args = parser.parse_args()

    left_out = ONLY_SAMPLES if args.sample_rate == 1 else CANNOT_SAMPLE
    names = args.heads or [name for name in CONTENDERS if name not in left_out]
    devices, rows = parse_devices(args.gpus), []
    for classes in args.classes:
        problem = Problem(
            classes, args.batch_size, args.feature_dim, devices,
            DTYPES[args.precision], args.loss, args.sample_rate, args.workspace_mib,
        )  # fmt: skip
        rows += compare(names, problem, args.repeats, args.rounds)
    title = f"B {args.batch_size}, D {args.feature_dim}, {args.precision}, {hardware(devices)}"
    print(f"\n{title}\n\n{markdown(rows)}")
    sizes = (f"{bytes_of_a_class(args.feature_dim, DTYPES[name]) / 1024:g} KiB in {name}" for name in ("fp32", "bf16"))
    print(f"\nOur centre and its momentum take {', and '.join(sizes)}.")
    if args.plot:
        plot(rows, title, args.plot)


if __name__ == "__main__":
    main()
