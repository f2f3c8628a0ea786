"""What runtime.c has counted in a dry run."""

import collections
import ctypes

NAMES = "launches", "replays", "waits", "illegal"


def counts():
    """Since the process began. Subtract two of these for the cost of what lies between them."""
    values = (ctypes.c_long * len(NAMES)).in_dll(ctypes.CDLL(None), "vgpu_counts")
    return collections.Counter(dict(zip(NAMES, values, strict=True)))
