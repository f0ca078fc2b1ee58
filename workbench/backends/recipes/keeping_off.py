"""Workarounds that keep operators off an engine, and how to see whether they really did.

Engines pass over such a request in silence: the operator may have another name by then, or be part of a fused pattern.
A model that is still wrong then says nothing about the workaround, so each one comes with a check.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

ON_PLACEMENT = "on placement"  # A program's fact of this name is a sentence that follows the count of what fell back.

Variables = Mapping[str, Any]  # the local variables of a recipe's `load`, when it returned, and its result as "run"
# Worker. Which of these operators the engine still computes. It must be a function at the top level of its module.
Check = Callable[[Variables, Sequence[str]], list[str]]


class KeepsOff(str):
    """A recipe that is meant to keep `ops` off the engine. With `after_call`, only a call can show whether it does."""

    ops: Sequence[str]
    check: Check
    after_call: bool

    def __new__(cls, recipe: str, ops: Sequence[str], check: Check, *, after_call: bool = False) -> KeepsOff:
        self = super().__new__(cls, recipe)
        self.ops = ops
        self.check = check
        self.after_call = after_call
        return self
