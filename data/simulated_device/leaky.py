"""A simulated accelerator that keeps state between calls. The fault is invented.

A convolution gives a NaN when the one before it had other pixels.
"""

import planted


def follows_other_pixels(call):
    pixels, before = call.args[0], call.plant.memory.get("pixels")
    call.plant.memory["pixels"] = pixels.clone()
    return before is not None and not before.equal(pixels)


planted.plant("nan_row", op="convolution", when=follows_other_pixels)
