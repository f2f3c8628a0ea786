"""All that an audit has found, as the tables and the page read it."""

from dataclasses import dataclass

import numpy as np

from data import Labelled

from .class_scores import Mixed, Pair
from .features import Features
from .image_scores import ImageScores


@dataclass
class Findings:
    data: Labelled
    names: list[str]  # of the run's classes, which all the class numbers below count
    features: Features
    scores: ImageScores
    pairs: list[Pair]
    mixed: list[Mixed]
    unknown: np.ndarray  # the images of classes that the run does not know

    def image_name(self, row: int) -> str:
        return self.data.images.name(int(self.features.indices[row]))

    def members(self, label: int) -> np.ndarray:
        """The rows of that class's images."""
        return np.arange(*np.searchsorted(self.features.labels, [label, label + 1]))

    def best_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(-self.scores.cosine[rows], kind="stable")]
