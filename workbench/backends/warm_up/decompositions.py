"""Two fifths of a small ExecuTorch build are spent in listing torch's operators again and again."""

import functools
import typing
from importlib import import_module

_utils = vars(import_module("torch._export.utils"))
_ops = vars(import_module("torch._ops"))

# This only touches each composite operator, so that torch.ops lists it. One that a model calls is listed anyway.
_utils["_materialize_cpp_cia_ops"] = functools.cache(_utils["_materialize_cpp_cia_ops"])
# Each decomposition evaluates one annotation some ten thousand times, and only typing's Callable remembers the result.
_ops["Callable"] = typing.Callable
# Torch lists aten's composite operators once in each process. Done here, that serves every fork.
_utils["_collect_all_valid_cia_ops_for_aten_namespace"]()
