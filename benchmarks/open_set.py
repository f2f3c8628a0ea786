"""Whether --fpir holds: enrol a third of a set's identities, calibrate on a third, and try the rest as strangers."""

import argparse
from pathlib import Path

import numpy as np

from data import open_training_set
from embed import load_model
from identify import Gallery

from .measure import markdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--checkpoint", required=True, help="a run that was not trained on these identities")
    parser.add_argument("--val_path", type=Path, required=True, help="a folder with a folder for each identity")
    parser.add_argument("--fpir", type=float, default=0.05, help="the rate to calibrate for")
    parser.add_argument("--splits", type=int, default=20, help="random cuts into thirds, after the one in turn")
    args = parser.parse_args()
    model, data = load_model(args.checkpoint), open_training_set(args.val_path)
    paths = np.array([data.images.name(index) for index in range(len(data.images))], object)
    names, vectors = np.array(list(map(str, data.class_names)), object)[data.labels], model.embed(paths)
    is_first_half = np.arange(len(paths)) % 2 == 0  # every other image of an identity is enrolled, and the rest ask

    orders = {"in turn": np.arange(len(data.class_names))}
    orders |= {
        f"seed {seed}": np.random.default_rng(seed).permutation(orders["in turn"]) for seed in range(args.splits)
    }

    rows = []
    for split, order in orders.items():
        third = order[data.labels] % 3
        enrolled, known, strangers = (third == 0) & is_first_half, (third == 0) & ~is_first_half, third == 2
        gallery = Gallery(model)
        gallery.add(paths[enrolled], names[enrolled])
        row: dict[str, object] = {"split": split}
        for source, others in (("own", None), ("given", paths[third == 1])):
            gallery.calibrate(args.fpir, others)
            given_names = np.array([match.name for match in gallery.match(vectors, k=1)], object)
            row[f"{source}: threshold"] = gallery.threshold
            row[f"{source}: FPIR"] = float(np.mean([name is not None for name in given_names[strangers]]))
            row[f"{source}: TPIR"] = float(np.mean(given_names[known] == names[known]))
        rows.append(row)
    columns = {title: np.array([row[title] for row in rows[1:]]) for title in rows[0] if title != "split"}
    for summary in (np.mean, np.min, np.max):
        rows.append(
            {"split": f"{summary.__name__} of the seeds"}
            | {title: float(summary(values)) for title, values in columns.items()}
        )
    print(markdown(rows))


if __name__ == "__main__":
    main()
