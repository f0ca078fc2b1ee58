"""Checks of a built-in case's settings, and of the packages that it needs."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Sequence
from numbers import Integral
from types import ModuleType

import torch
from packaging.version import Version

from workbench.numerics.formats import dtype_name, parse_dtype
from workbench.results.errors import InputError, UnavailableError
from workbench.results.words import did_you_mean


def whole_number(name: str, value: object, *, least: int = 1, most: int = 2**31, multiple: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name}={value!r} must be a whole number from {least:,} to {most:,}.")
    number = int(value)
    if number % multiple:
        raise InputError(f"{name}={number} must be a multiple of {multiple}, such as {number + -number % multiple}.")
    return number


def one_of(name: str, value: object, options: Sequence[str]) -> str:
    if value not in options:
        raise InputError(
            f"{name}={value!r} is unknown.{did_you_mean(str(value), options)} Use one of: {', '.join(options)}."
        )
    return str(value)


def float_dtype(name: str, value: str | torch.dtype) -> torch.dtype:
    dtype = parse_dtype(value, name)
    one_of(name, dtype_name(dtype), ("float32", "float16", "bfloat16"))
    return dtype


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def install_command(package: str) -> str:
    """These two would have pip replace torch, against which engines are built, unless it is told to keep it."""
    if package in ("timm", "torchvision"):
        return f"pip install {package} torch=={Version(torch.__version__).public}"
    return f"pip install {package}"


def require(module: str, purpose: str) -> ModuleType:
    package = module.partition(".")[0]
    # torchao, which diffusers and transformers import too, logs warnings about GPU kernels that no case uses.
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        importlib.import_module(package)
        return importlib.import_module(module)
    except ImportError as error:
        if error.name == package and isinstance(error, ModuleNotFoundError):
            problem = f"{purpose} needs {package}, which is not installed. Run: {install_command(package)}"
        else:
            problem = f"{purpose} needs {module}: {first_line(error)}. Run: pip install --upgrade {package}"
        raise UnavailableError(problem) from error
    finally:
        logging.disable(disabled)
