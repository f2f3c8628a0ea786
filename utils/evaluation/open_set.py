"""Open-set identification: a threshold for a query's best cosine with a whole gallery, and the rates that it gives.

A query gets a name when that cosine is above the threshold. FPIR is the share of strangers' queries that get one.
"""

import math

from torch import Tensor

from .retrieval import Retrieved
from .verification import CLEARANCE, Scores

POWERS = (1, 2)  # rates of 1e-1 and 1e-2
_ROUNDING = 1e-9  # since 0.29 * 100 is below 29


def strangers_needed(fpir: float) -> int:
    """The fewest strangers with which this FPIR can be measured, which is enough for one of them to pass."""
    return math.ceil((1 - _ROUNDING) / fpir)


def threshold_at(strangers: Tensor, fpir: float) -> float:
    """The lowest threshold that at most `fpir` of the strangers' best cosines [S] pass."""
    allowed = min(math.floor(fpir * len(strangers) + _ROUNDING), len(strangers) - 1)
    return min(1.0, float(strangers.topk(allowed + 1).values[-1]) + CLEARANCE)


def open_set_scores(found: Retrieved) -> Scores:
    """TPIR and its thresholds, or None with too few queries. Each is a stranger once its identity is left out."""
    strangers = found.nearest_other[found.nearest_other.isfinite()]
    is_enrolled, is_right = found.nearest_match.isfinite(), found.nearest_match > found.nearest_other
    rates: Scores = {}
    thresholds: Scores = {}
    for power in POWERS:
        threshold = rate = None
        if len(strangers) >= strangers_needed(10**-power):
            threshold = threshold_at(strangers, 10**-power)
            rate = float((is_right & (found.nearest_match > threshold)).sum() / is_enrolled.sum().double())
        rates[f"tpir_at_fpir_1e-{power}"], thresholds[f"threshold_at_fpir_1e-{power}"] = rate, threshold
    return rates | thresholds
