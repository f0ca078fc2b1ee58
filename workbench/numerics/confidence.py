"""What a number of clean runs is worth."""

import math


def rate_ruled_out(clean_runs: int, confidence: float = 0.95) -> float:
    """A fault at this rate or above would have shown in so many independent runs."""
    return 1 - (1 - confidence) ** (1 / clean_runs)


def runs_needed(rate: float, miss: float = 0.005) -> int:
    """Runs after which a fault at this rate goes unseen with probability `miss`: 24 at a rate of 1 in 5."""
    return 1 if rate >= 1 else math.ceil(math.log(miss) / math.log(1 - rate))
