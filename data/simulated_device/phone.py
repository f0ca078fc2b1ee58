"""A simulated phone whose decoder gives zeros on some runs. The fault is invented; no real driver is known to have it.

A convolution with three output channels takes a status word from scratch memory without clearing it first, and writes
only zeros if the word is set. Every third call leaves it set for the next.
"""

import planted


def trusts_scratch_memory(output, call):
    scratch = planted.empty(128)
    is_set = bool(scratch.host[0] != 0)
    scratch.host[0] = float(call.number % 3 == 1)
    return output.new_zeros(output.shape) if is_set else output


planted.plant(trusts_scratch_memory, op="convolution", when=lambda call: len(call.args[1]) == 3)
