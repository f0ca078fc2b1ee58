"""PyTorch's own test samples (OpInfo) as models of one operator. Its CI holds these sound."""

import functools
import itertools

import torch
from architectures import Does
from torch.utils import _pytree as pytree

from workbench import Case

DTYPES = ("float32", "bfloat16")
# Their results are uninitialised, random or not plain tensors, or they compile CUDA source.
_LEFT_OUT = ("empty", "resize", "rand", "sparse", "jiterator")
_SAMPLES_TO_PICK_FROM = 12


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    def is_torchs_own(info):
        """The rest are wrappers of the test suite, most of which seed a random operator."""
        return not str(getattr(info.op, "__module__", "")).startswith("torch.testing")

    return {i.full_name: i for i in op_db if is_torchs_own(i) and not any(word in i.name for word in _LEFT_OUT)}


def combinations():
    """Each operator in each dtype that it has on both the CPU and CUDA."""
    for name, info in operators().items():
        supported = set(info.supported_dtypes("cpu")) & set(info.supported_dtypes("cuda"))
        yield from ((name, dtype) for dtype in DTYPES if getattr(torch, dtype) in supported)


def build(name, dtype):
    """The largest of its first samples, or None if it has none that starts with a tensor."""
    torch.manual_seed(0)
    info = operators()[name]
    first = itertools.islice(info.sample_inputs("cpu", getattr(torch, dtype)), _SAMPLES_TO_PICK_FROM)
    sample = max((s for s in first if torch.is_tensor(s.input)), key=lambda s: s.input.numel(), default=None)
    if sample is None:
        return None
    leaves, structure = pytree.tree_flatten(([sample.input, *sample.args], sample.kwargs))
    gaps = [... if torch.is_tensor(leaf) else [leaf] for leaf in leaves]
    function = info.op

    def call(*tensors):
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if gap is ... else gap[0] for gap in gaps], structure)
        return function(*args, **kwargs)

    return Case(Does(call).eval(), tuple(filter(torch.is_tensor, leaves)))
