"""Draws small faults that repeat exactly, in fp16 and bfloat16. Each is a function of its number."""

import math
import random

from architectures import REAL
from faults import Planted, calls_of, struck

SMALLEST, LARGEST = 0.005, 0.04  # the sizes that are aimed at, as shares of the kernel's output
_ANY_KERNEL = ["scale", "noise", "offset"]
_OWN_EFFECTS = {
    "addmm": ["lost_terms"],
    "mm": ["lost_terms"],
    "gelu": ["steeper", "steeper", "other_gelu"],
    "silu": ["steeper", "steeper"],
}


def draw(number, cases, attempt=0):
    chance = random.Random(f"small/{number}/{attempt}")
    architecture, dtype = chance.choice(list(REAL)), ("bfloat16", "float16")[number % 2]
    calls = calls_of(cases(architecture))
    kernel = chance.choice(sorted({call[0] for call in calls}))
    calls = [call for call in calls if call[0] == kernel]
    size = math.exp(chance.uniform(math.log(SMALLEST), math.log(LARGEST)))

    plant = dict(effect=chance.choice(_ANY_KERNEL + _OWN_EFFECTS.get(kernel, []) * 2), op=kernel)
    if plant["effect"] in ("scale", "steeper"):  # A steeper gate moves the output by about half as much.
        plant["factor"] = 1 + chance.choice([-1, 1]) * size * (2 if plant["effect"] == "steeper" else 1)
    elif plant["effect"] in ("noise", "offset"):
        plant["size"] = size
    if chance.random() < 1 / 3:
        plant["module"] = chance.choice(calls)[2]
        calls = [call for call in calls if call[2] == plant["module"]]
    return Planted(architecture, dtype, "wrong", plant, struck(cases(architecture), plant, calls))
