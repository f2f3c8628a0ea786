"""Signs that a set has been misread."""

from collections.abc import Iterator

import numpy as np

from .sets import Labelled, QueryGallery, sightings_in


def describe_labels(data: Labelled) -> str:
    counts, last = np.bincount(data.labels), len(data.class_names) - 1
    examples = ", ".join(repr(str(data.class_names[i])) for i in sorted({0, min(1, last), last // 2, last}))
    sizes = f"{counts.min():,} images at least, {np.median(counts):,g} at the median and {counts.max():,} at most"
    return f"{data.source or 'the set'}, such as {examples}; a class has {sizes}"


def label_warnings(data: Labelled) -> Iterator[str]:
    counts = np.bincount(data.labels)
    if (singles := np.count_nonzero(counts == 1)) >= 0.8 * len(counts):
        yield f"{singles:,} of the {len(counts):,} classes have one image: are the labels row numbers or file names?"
    largest, share = int(counts.argmax()), counts.max() / counts.sum()
    times = counts.max() / np.median(np.delete(counts, largest)) if len(counts) > 1 else 1
    if (share >= 0.2 and times >= 2.5) or (share >= 0.05 and times >= 20):
        yield (
            f"the label {str(data.class_names[largest])!r} holds {share:.0%} of the images; "
            "if it means unidentified, drop it with skip_labels in a .toml"
        )


def queries_without_match(data: Labelled | QueryGallery) -> tuple[int, int]:
    """How many queries have no match from another camera and sighting, and how many queries there are."""
    if isinstance(data, Labelled):
        identities, cameras, queries, gallery = data.labels, data.ranking_cameras(), slice(None), slice(None)
    else:
        identities, cameras, gallery = data.identities, data.cameras, slice(data.num_queries, None)
        queries = np.flatnonzero(identities[: data.num_queries] >= 0)  # type: ignore[assignment]
    cameras = np.arange(len(identities)) if cameras is None else cameras

    def within(keys: np.ndarray, views: np.ndarray) -> np.ndarray:
        return keys.astype(np.int64) * (int(views.max()) + 1) + views

    def in_the_gallery(keys: np.ndarray) -> np.ndarray:
        ascending = np.sort(keys[gallery])
        return ascending.searchsorted(keys[queries], "right") - ascending.searchsorted(keys[queries])

    views = within(identities, cameras)
    matches = in_the_gallery(identities) - in_the_gallery(views)
    if (sightings := sightings_in(data.columns)) is not None:
        matches += in_the_gallery(within(views, sightings)) - in_the_gallery(within(identities, sightings))
    return int(np.count_nonzero(matches == 0)), len(matches)
