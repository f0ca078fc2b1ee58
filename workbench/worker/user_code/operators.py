"""Gives a worker the operators that the user's code added to torch."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

import torch

from workbench.cases.script import import_file
from workbench.worker.models import unpickle
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import Operators


def register(operators: Operators, blobs: Blobs) -> None:
    """The model may not need each of them. If it does need one that is missing, that is reported at the call."""
    for module in operators.modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    for file in operators.files:
        with contextlib.suppress(Exception):
            import_file(Path(file))
    if operators.code:
        unpickle(operators.code, blobs)
    if operators.copies:
        for define in cast(list[Callable[[], object]], unpickle(operators.copies, blobs)):
            define()


def define_custom_op(
    name: str, schema: str, kernels: Mapping[str | None, Callable[..., object]], fake: Callable[..., object] | None
) -> None:
    arguments = torch._C.parse_schema(name + schema).arguments
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    (device, kernel), *others = kernels.items()
    custom = torch.library.custom_op(name, kernel, mutates_args=written, device_types=device, schema=schema)
    for device, kernel in others:
        custom.register_kernel(device, kernel)
    if fake:
        custom.register_fake(fake)
