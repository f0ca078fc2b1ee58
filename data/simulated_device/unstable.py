"""A simulated accelerator whose output changes from call to call. The fault is invented.

GELU works on tiles of 8 rows. On one call in nine, a last tile that is not full comes out 64 times too large.
VENDOR_OP_gelu=safe switches to a sound kernel.
"""

import planted

TILE = 8


def spoils_the_last_tile(output, call):
    spoiled = output.clone()
    spoiled[len(output) // TILE * TILE :] *= 64
    return spoiled


planted.plant(spoils_the_last_tile, op="gelu", when=lambda call: call.number % 9 == 1, unless_set="VENDOR_OP_gelu")
