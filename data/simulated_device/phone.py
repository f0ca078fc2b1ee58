"""A simulated phone whose decoder gives zeros on some runs. The fault is invented.

A convolution with three output channels takes scratch buffers without clearing them, and writes only zeros if the first
starts with a NaN. Every third call leaves NaNs there for the next.
"""

import math

import planted


def trusts_scratch_memory(output, call):
    scratch = [planted.empty(output.numel()) for _ in range(3)]
    is_spoiled = bool(scratch[0].host[0].isnan())
    for buffer in scratch:
        buffer.host.fill_(math.nan if call.number % 3 == 1 else 0.0)
    return output.new_zeros(output.shape) if is_spoiled else output


planted.plant(trusts_scratch_memory, op="convolution", when=lambda call: len(call.args[1]) == 3)
