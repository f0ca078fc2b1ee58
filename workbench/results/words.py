"""Small pieces of the sentences that results are told in."""

import difflib
import itertools
import math
from collections.abc import Iterable, Sequence

LEFT_OUT = "<left out>"  # stands for an input or an output in an export without data
TOKENS_QUESTION = "Would the backend pick another token than the reference?"  # Its answer quotes the model's output.
WIDER_QUESTION = "Does keeping a few layers wider win the accuracy back?"  # Its answer is a cure, and not a cause.
MADE_INPUTS = (  # a note on a case, which each front end follows with its own way to give real ones
    "The inputs are made from what the file declares: seeded random values, with indices in range, masks of ones and "
    "an empty cache. A fault that needs real data may not show."
)
NEARLY_ONE = 0.9999  # Further digits of a cosine or an SSIM tell a reader nothing.
_LEAST_SHARE = 1e-6  # fp32's own rounding is about this large.
_FAR_BEYOND = 1000  # times the noise floor
_MOST_LAYERS = 3  # that a sentence names


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A sentence, with a space before it, that suggests the closest option; or nothing."""
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""


def ranges(numbers: Iterable[int]) -> str:
    """As in "3, 8, 13 to 17"."""
    groups = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    stretches = [[str(number) for _, number in group] for _, group in groups]
    return ", ".join(f"{each[0]} to {each[-1]}" if len(each) > 2 else ", ".join(each) for each in stretches)


def first_few(items: Sequence[object], most: int) -> str:
    """As in "1, 2, 3, ..."."""
    listed = ", ".join(map(str, items[:most]))
    return f"{listed}, ..." if len(items) > most else listed


def index_of(part: Sequence[Sequence[int]]) -> str:
    """A part of a tensor as Python indexes it: "[0:1, 96:104, 0:128256]"."""
    return f"[{', '.join(f'{start}:{stop}' for start, stop in part)}]"


def count(number: int, noun: str) -> str:
    """As in "1 run" and "3 processes"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}{'es' if noun.endswith('s') else 's'}"


def numbered(name: str, number: int) -> str:
    """As in "repro", "repro_2" and "repro_3"."""
    return name if number == 1 else f"{name}_{number}"


def name_layers(layers: Sequence[str], noun: str = "layer") -> str:
    """As in "fc1, fc2 and 3 more layers"."""
    names = [name_layer(layer) for layer in layers]
    if len(names) > _MOST_LAYERS:
        names[_MOST_LAYERS - 1 :] = [count(len(names) - _MOST_LAYERS + 1, f"more {noun}")]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def name_layer(layer: str) -> str:
    return f"module {layer}" if layer[:1].isdigit() else layer or "the model's own forward"


def name_output(name: str) -> str:
    """As in "output logits". A model's only result is itself called "output"."""
    return "the output" if name == "output" else f"output {name}"


def percent(share: float) -> str:
    """It never rounds to 0% or 100% what is not quite that, and it has no exponent."""
    if not math.isfinite(share):
        return f"{share:.0%}"
    if share >= 1e4:
        return "over 1,000,000%"
    if share > 1:
        return f"{float(f'{share:.3g}'):,.0%}"
    if 0 < share < _LEAST_SHARE:
        return f"under {100 * _LEAST_SHARE:g}%"
    return f"{100 * share:.2g}%" if share < 0.1 else f"{_short_of(100, 100 * share, 0)}%"


def multiple(ratio: float) -> str:
    """To two digits, as in "3.7" and "24,000"."""
    return f"{float(f'{ratio:.2g}'):,.0f}" if 10 <= ratio < 1e9 else f"{ratio:.2g}"


def magnitude(value: float) -> str:
    """A value's size to three digits, as in "921,000", which reads well beside fp16's 65,504."""
    return f"{float(f'{value:.3g}'):,.0f}" if 1000 <= value < 1e9 else f"{value:.3g}"


def off_by(error: float) -> str:
    """A relative RMS error, as it follows "off by": "0.11%", or "130 times its size"."""
    return f"{multiple(error)} times its size" if 2 <= error < math.inf else percent(error)


def beyond_rounding(ratio: float) -> str:
    """A multiple of the noise floor. A large one says more of the floor than of the fault, so it has no figure."""
    return "far beyond rounding" if ratio >= _FAR_BEYOND else f"{multiple(ratio)} times what rounding explains"


def similarity(value: float) -> str:
    """A cosine or SSIM, with the digits that it takes to tell it from 1."""
    if value > NEARLY_ONE and round(value, 6) < 1:
        return f"above {NEARLY_ONE}"
    return _short_of(1, value, 3)


def _short_of(limit: int, value: float, decimals: int) -> str:
    most = 6  # A figure that needs more digits than this is as good as perfect.
    decimals = next((digits for digits in range(decimals, most) if round(value, digits) != limit), most)
    return str(limit) if round(value, most) >= limit else f"{value:.{decimals}f}"


def duration(seconds: float) -> str:
    """To two digits, since a time varies by more than that."""
    seconds = float(f"{seconds:.2g}")
    return f"{seconds:,g} s" if seconds >= 1 else f"{1000 * seconds:g} ms"


def size_in_bytes(size: int) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB")):
        if size >= 0.9995 * unit:
            return f"{size / unit:.3g} {name}"
    return f"{size / 1e3:.3g} kB"
