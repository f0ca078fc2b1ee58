"""A CPU backend whose linear layers have a fault. Its processes start several times quicker than the test device's."""

PLUGIN = """
import os, torch

sound = torch.nn.functional.linear

def linear(x, *weights):
    y = sound(x, *weights)
    return {effect} if {when} else y

torch.nn.functional.linear = linear
"""


def faulty_cpu(folder, when, effect="1.5 * y"):
    plugin = folder / "faulty_linear.py"
    plugin.write_text(PLUGIN.format(when=when, effect=effect))
    return f"cpu,plugin={plugin}"
