"""The environment block of a report: what `torch.utils.collect_env` gives, and what it lacks."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import operator
import os
import platform
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Protocol

from workbench.environment import vulkan
from workbench.environment.redact import SECRET, is_secret_name, redact
from workbench.results.errors import UnavailableError, WorkbenchError
from workbench.results.records import Environment
from workbench.version import __version__

# What bears on every backend: torch, the models' libraries, and the machine's drivers. Each engine declares the rest.
_PACKAGES = ("torch", "torchao", "*triton*", "transformers", "diffusers", "numpy", "flash-attn", "xformers")
_VARIABLES = re.compile(
    r"(PYTORCH|TORCH\w*|ATEN|TRITON|CUDA|CUBLAS\w*|CUDNN|NVIDIA|HIP|HSA|ROCR|ROCM|ROCBLAS|MIOPEN|AMD|SYCL|ZE|ONEAPI"
    r"|ONEDNN|DNNL|MKL|OMP|OPENBLAS|VK|MESA|LP|GALLIVM|RADV|ANV|MVK|MALLOC)_\w+|LD_PRELOAD|LD_LIBRARY_PATH"
)
_PLUGIN_GROUPS = ("[torch.backends]", "[workbench.backends]")  # a package with such an entry point is listed too
# Containers and torch set these by themselves, and they change no result.
_NOISE = re.compile(r"NVIDIA_(REQUIRE_|PRODUCT_|BUILD_|VISIBLE_)\w*|TORCHINDUCTOR_CACHE_DIR")
# lscpu lists the attacks that this machine is open to, which a public issue should not, and which change no result.
_VULNERABILITY = re.compile(r"^Vulnerability .*\n", re.MULTILINE)
_FLAGS = (
    "cuda.matmul.allow_tf32",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.allow_tf32",
    "cudnn.conv.fp32_precision",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
)
_ASK_TORCH = """
import gc, json, os, sys
gc.disable()
sys.path[:] = json.loads(sys.argv[1])
from workbench.environment.collect import describe_torch
print("\\n" + json.dumps(describe_torch()), flush=True)
os._exit(0)  # Taking torch down takes a second.
"""
_SECONDS = 120
_first_call = threading.Lock()

TorchFacts = tuple[str, dict[str, str]]  # the text of `torch.utils.collect_env`, and the default precision flags


class EngineDeclarations(Protocol):
    """The part of an engine's `EngineInfo` that says what to list."""

    @property
    def packages(self) -> Sequence[str]: ...
    @property
    def related_packages(self) -> Sequence[str]: ...
    @property
    def variables(self) -> Sequence[str]: ...


def collect(
    engines: Sequence[EngineDeclarations] = (), ask_a_child: Callable[[float], TorchFacts] | None = None
) -> Environment:
    """This machine, redacted. Never raises, and touches no device here: child processes do that, once.

    Args:
        ask_a_child: Has another process call `describe_torch` within so many seconds. By default, a new interpreter.
    """
    with _first_call:
        text, default_flags = _ask_torch(ask_a_child or _ask_a_new_interpreter)
        devices = _attempt(_vulkan_section)
    sections = {
        "Packages": _attempt(lambda: package_versions(engines)),
        "Vulkan": devices,
        # Importing torch would load every installed vendor plugin, and without it no flag can have been changed.
        "Precision flags": _attempt(precision_flags) if "torch" in sys.modules else default_flags,
        "Variables": _attempt(lambda: relevant_variables(engines)),
    }
    return Environment(
        redact(_VULNERABILITY.sub("", text)),
        {title: {key: redact(value) for key, value in rows.items()} for title, rows in sections.items() if rows},
    )


def describe_torch() -> TorchFacts:
    """For a child process, since it opens the GPU."""
    if hasattr(os, "nice"):
        os.nice(10)  # Only the report needs this, so the work that leads to the verdict goes first.
    from torch.utils.collect_env import get_pretty_env_info

    return get_pretty_env_info(), precision_flags()


def precision_flags() -> dict[str, str]:
    """The torch settings that change results, as they stand in this process."""
    import torch

    readers: dict[str, Callable[[], object]] = {
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
        "cpu_capability": torch.backends.cpu.get_cpu_capability,
        **{name: functools.partial(operator.attrgetter(name), torch.backends) for name in _FLAGS},
    }
    flags = {}
    for name, read in readers.items():
        # An older torch lacks some, and a newer one refuses the old TF32 flags once the new ones are set.
        with contextlib.suppress(AttributeError, RuntimeError):
            flags[name] = str(read())
    return flags


def relevant_variables(engines: Sequence[EngineDeclarations] = ()) -> dict[str, str]:
    """The variables that steer torch, engines and drivers, redacted."""
    patterns = [pattern for engine in engines for pattern in engine.variables]
    return {
        name: SECRET if is_secret_name(name) else redact(value)
        for name, value in sorted(os.environ.items())
        if (_VARIABLES.fullmatch(name) or _matches(name, patterns)) and not _NOISE.fullmatch(name)
    }


def package_versions(engines: Sequence[EngineDeclarations] = ()) -> dict[str, str]:
    """torch, the engines and vendor plugins, from their metadata: none of them is imported."""
    declared = [name for engine in engines for name in (*engine.packages, *engine.related_packages)]
    return dict(_package_versions(tuple(sys.path), (*_PACKAGES, *declared)))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@functools.cache
def _package_versions(path: tuple[str, ...], patterns: tuple[str, ...]) -> dict[str, str]:
    # Folder names are enough to choose from; parsing every package's metadata takes a large part of a second.
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, path):
        for entry in os.listdir(folder):
            if not entry.endswith((".dist-info", ".egg-info")):
                continue
            name = re.sub(r"[_.]+", "-", entry.rpartition(".")[0].partition("-")[0]).lower()
            package = metadata.Distribution.at(os.path.join(folder, entry))
            entry_points = package.read_text("entry_points.txt") or ""
            is_plugin = any(group in entry_points for group in _PLUGIN_GROUPS)
            if name not in found and (is_plugin or _matches(name, patterns)) and package.version:
                found[name] = package.version
    return {"numerics-workbench": __version__, **dict(sorted(found.items()))}


@functools.cache
def _ask_torch(ask_a_child: Callable[[float], TorchFacts]) -> TorchFacts:
    try:
        return ask_a_child(_SECONDS)
    except (OSError, ValueError, WorkbenchError) as error:
        basics = f"Python version: {platform.python_version()}\nPython platform: {platform.platform()}"
        return f"torch.utils.collect_env failed: {error}\n{basics}", {}


def _ask_a_new_interpreter(seconds: float) -> TorchFacts:
    try:
        child = subprocess.run(
            [sys.executable, "-c", _ASK_TORCH, json.dumps([str(entry) for entry in sys.path] + [_package_parent()])],
            env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"no answer in {seconds} s") from None
    if child.returncode:
        raise UnavailableError(child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}")
    text, flags = json.loads(child.stdout.strip().rpartition("\n")[2])
    return text, flags


def _package_parent() -> str:
    return os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


@functools.cache
def _vulkan_section() -> dict[str, str]:
    survey = vulkan.survey()
    if not survey.devices:
        return {"Devices": f"none: {survey.problem}"}
    rows = {}
    for index, device in enumerate(survey.devices):
        for name, value in device.facts().items():
            label = name.removeprefix("Vulkan ").removeprefix("device")
            rows[f"Device {index} {label}".strip()] = value
    return rows


def _attempt(section: Callable[[], dict[str, str]]) -> dict[str, str]:
    try:
        return section()
    except Exception as error:  # a missing section must not cost the user their report
        return {"Could not collect": f"{type(error).__name__}: {error}"}
