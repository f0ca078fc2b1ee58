"""Each vendor's switches for TF32, or for HF32 as Ascend calls its own. All of them have one on by default."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from operator import attrgetter

import torch

from workbench.backends.protocol import Switch

_TORCHS_OWN = ("backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32")
# By the kind of device, as attributes of `torch`. The first of each is on by default: torch_npu's npu/npu_config.py,
# torch_mlu's csrc/utils/common.h and torch_musa's csrc/aten/utils/Context.h set them. Torch-FL follows torch's own.
_FLAGS = {
    "cuda": _TORCHS_OWN,
    "flagos": _TORCHS_OWN,
    "npu": ("npu.conv.allow_hf32", "npu.matmul.allow_hf32"),
    "mlu": ("backends.cnnl.allow_tf32", "backends.mlu.matmul.allow_tf32"),
    "musa": ("backends.mudnn.allow_tf32",),
}
# Torch's newer flags, which its older ones set too. Unlike those, they can be read whichever the user has set.
_PRECISIONS = {
    "cuda": ("cudnn.conv", "cudnn.rnn", "cuda.matmul"),
    "cpu": ("mkldnn.conv", "mkldnn.rnn", "mkldnn.matmul"),
}
_FACT = "tf32"
_ALWAYS = "always, in matrix products"


def allow_tf32(*, kind: str, allowed: bool) -> None:
    """Reproducers hold these lines, so each flag is spelled out."""
    if kind == "npu":
        torch.npu.conv.allow_hf32 = torch.npu.matmul.allow_hf32 = allowed  # type: ignore[attr-defined]
    elif kind == "mlu":
        torch.backends.cnnl.allow_tf32 = torch.backends.mlu.matmul.allow_tf32 = allowed  # type: ignore[attr-defined]
    elif kind == "musa":
        torch.backends.mudnn.allow_tf32 = allowed  # type: ignore[attr-defined]
    elif kind == "cpu":
        for name in ("conv", "rnn", "matmul"):
            getattr(torch.backends.mkldnn, name).fp32_precision = "tf32" if allowed else "ieee"
    else:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def tf32_facts(kind: str) -> dict[str, str]:
    """Worker. Nothing, for a device that is not known to have it."""
    built_for = getattr(sys.modules.get("torch_fl"), "_build_accelerator", str)
    if kind == "flagos" and built_for() == "ascend":  # Its csrc/aten/backends/ascend/matmul.cc reads no flag.
        return {_FACT: _ALWAYS}
    if kind == "cpu":  # It is off unless the caller has lowered the precision, which can also be to bfloat16.
        return {_FACT: "allowed"} if _is_lowered("cpu") else {}
    try:
        return {_FACT: "allowed" if any(attrgetter(flag)(torch) for flag in _FLAGS[kind]) else "off"}
    except RuntimeError:  # The caller has used the newer flags, and torch then refuses to read the older ones.
        return {_FACT: "allowed" if _is_lowered("cuda") else "off"}
    except (AttributeError, KeyError):
        return {}


def _is_lowered(kind: str) -> bool:
    return any(attrgetter(flag)(torch.backends).fp32_precision in ("tf32", "bf16") for flag in _PRECISIONS[kind])


def tf32_switches(kind: str, facts: Mapping[str, str]) -> list[Switch]:
    if facts.get(_FACT) != "allowed":
        return []
    if kind == "cpu":
        code = " = ".join([*(f"torch.backends.{flag}.fp32_precision" for flag in _PRECISIONS[kind]), '"ieee"'])
        return [Switch("precision", "keeping fp32 products in fp32", {"tf32": False}, code=code)]
    code = " = ".join([*(f"torch.{flag}" for flag in _FLAGS.get(kind, _TORCHS_OWN)), "False"])
    return [Switch("precision", f"turning {'HF32' if kind == 'npu' else 'TF32'} off", {"tf32": False}, code=code)]


def fixed_tf32(facts: Mapping[str, str]) -> tuple[str, str] | None:
    """The format and its cause, for a device on which no switch turns it off."""
    cause = "Torch-FL's fixed cubeMathType on Ascend, which allows HF32"
    return ("tf32", cause) if facts.get(_FACT) == _ALWAYS else None
