"""ONNX Runtime, through torch's ONNX exporter."""

from __future__ import annotations

import ctypes
import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from workbench.backends.eager import processor
from workbench.backends.exported import EXPORT, export_steps, installed, rewrites
from workbench.backends.protocol import ONE_THREAD, EngineInfo, LoweringStep, Switch, Tensors
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS

CPU = "CPUExecutionProvider"
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}

_RECIPE = """\
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
{imports}import torch


def load(model, inputs):
{export}    onnx_model = torch.onnx.export(program, verbose=False).model_proto
{session}    names = [x.name for x in session.get_inputs()]
    return lambda *inputs: [torch.tensor(y) for y in session.run(None, dict(zip(names, (x.numpy() for x in inputs))))]
"""


@dataclass(frozen=True)
class OnnxRuntime:
    """A subclass for another way to reach a provider overrides `describe`, `session` and the two `_lines` methods."""

    provider: str = CPU
    provider_options: Mapping[str, Any] | None = None
    optimization: str = "all"
    arena: bool = True

    build_imports: ClassVar = ("torch._dynamo", "torch.onnx._internal.exporter._compat", "onnxscript.optimizer")
    build_settings: ClassVar = ()  # no option changes the exported file

    def __post_init__(self) -> None:
        if self.optimization is None:  # "none" in a SPEC
            object.__setattr__(self, "optimization", "none")
        if self.optimization not in LEVELS:
            raise InputError(f"optimization={self.optimization} is unknown. Use one of: {', '.join(LEVELS)}.")
        if self.provider_options is not None and not isinstance(self.provider_options, Mapping):
            raise InputError("provider_options must be a dict, such as provider_options={'device_id': 0}.")

    @property
    def engine_info(self) -> EngineInfo:
        kind = self.provider.lower().removesuffix("executionprovider")
        return EngineInfo(
            FORMS["onnxruntime"],
            packages=("onnxruntime", "onnx", "onnxscript"),
            related_packages=("onnxruntime-*",),
            variables=("ORT_*",),
            device=f"{kind}:{index}" if (index := (self.provider_options or {}).get("device_id")) else kind,
            no_telemetry={"ORT_DISABLE_TELEMETRY": "1"},
            safe_options=("provider", "optimization"),
            safe_to_preload=("onnxscript",),
            built_against_torch=False,
        )

    def describe(self) -> Mapping[str, str]:
        installed("onnxscript", "onnxruntime")
        provider = self._provider()
        device = processor() if provider == CPU else f"the device of {provider}"
        return {"engine": f"ONNX Runtime {runtime().__version__}, {provider}", "device": device}

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        program = torch.export.export(model, tuple(tensor.contiguous() for tensor in inputs))
        converted = torch.onnx.export(program, verbose=False)
        assert converted is not None
        converted.save(folder / "model.onnx", external_data=True)

    def open(self, folder: Path) -> OnnxProgram:
        return OnnxProgram(*self.session(folder / "model.onnx", self.session_options()))

    def session_options(self) -> Any:
        ort = runtime()
        options = ort.SessionOptions()
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[self.optimization])
        options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = bool(self.arena)
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    def session(self, path: Path, options: Any) -> tuple[Any, str]:
        """The session, and the provider that is under test."""
        provider = self._provider()
        return runtime().InferenceSession(path, options, [(provider, dict(self.provider_options or {}))]), provider

    def recipe(self, export: str = EXPORT, session: str | None = None) -> str:
        return _RECIPE.format(imports=self.import_lines(), export=export, session=session or self.session_lines())

    def import_lines(self) -> str:
        return "import onnxruntime\n"

    def session_lines(self) -> str:
        provider = self.provider if self.provider.endswith("Provider") else f"{self.provider}ExecutionProvider"
        providers = [(provider, dict(self.provider_options))] if self.provider_options else [provider]
        if self.optimization == "all":
            return (
                f"    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), providers={providers!r})\n"
            )
        return (
            "    options = onnxruntime.SessionOptions()\n"
            f"    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{LEVELS[self.optimization]}\n"
            f"    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options, {providers!r})\n"
        )

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        found = [(title, self.recipe(lines)) for title, lines in rewrites(ops)]
        if self.optimization != "none":
            found.append(
                ("Turn off graph optimizations", type(self)(**{**vars(self), "optimization": "none"}).recipe())
            )
        return found

    def steps(self) -> Sequence[LoweringStep]:
        ours = "microsoft/onnxruntime"
        steps = [
            *export_steps()[:1],
            LoweringStep("the conversion to ONNX", "pytorch/pytorch", OnnxEvaluator),
            LoweringStep("ONNX Runtime's CPU kernels", ours, OnnxRuntime, {"optimization": "none"}),
            LoweringStep("ONNX Runtime's graph optimizations", ours, OnnxRuntime),
        ]
        if type(self) is not OnnxRuntime or not self.provider.startswith("CPU"):
            steps.append(LoweringStep("the execution provider", ours, type(self), vars(self)))
        return steps

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        found = [dataclasses.replace(ONE_THREAD, code="options.intra_op_num_threads = 1")]
        if self.arena:
            code = "options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False"
            found.append(Switch("memory", "turning off memory pooling", {"arena": False}, code=code))
        given = dict(self.provider_options or {})
        if self.provider.startswith("CUDA") and str(given.get("use_tf32", 1)) != "0":
            options = {"provider_options": {**given, "use_tf32": 0}}
            code = 'providers = [("CUDAExecutionProvider", {"use_tf32": 0})]'
            found.append(Switch("precision", "turning TF32 off", options, code=code))
        return found

    def _provider(self) -> str:
        available = runtime().get_available_providers()
        for name in available:
            if self.provider.lower() in (name.lower(), name.lower().removesuffix("executionprovider")):
                return name
        raise UnavailableError(
            f"This ONNX Runtime has no provider {self.provider}; it has {', '.join(available)}. "
            "Install the vendor's build of onnxruntime, or pass python=PATH for an environment that has it."
        )


class OnnxProgram:
    def __init__(self, session: Any, provider: str) -> None:
        if provider not in session.get_providers():
            raise UnavailableError(
                f"ONNX Runtime could not start {provider} and fell back to the CPU. Check its driver."
            )
        session.disable_fallback()
        self.session, self.provider = session, provider

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        names = [argument.name for argument in self.session.get_inputs()]
        dense = [tensor.contiguous() for tensor in inputs]
        values = self.session.run_with_ort_values(None, dict(zip(names, map(_to_ort, dense), strict=True)))
        return tuple(map(_from_ort, values))

    def placement(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        on_engine, fell_back = Counter[str](), Counter[str]()
        for part in self.session.get_provider_graph_assignment_info():
            names = (node.op_type for node in part.get_nodes() if not node.op_type.startswith("Memcpy"))
            (on_engine if part.ep_name == self.provider else fell_back).update(names)
        return on_engine, fell_back


class OnnxEvaluator(OnnxRuntime):
    """The converted graph in ONNX's own reference evaluator. It tells the converter's faults from the runtime's."""

    def open(self, folder: Path) -> Any:
        evaluator = import_module("onnx.reference").ReferenceEvaluator(str(folder / "model.onnx"))

        def run(*inputs: torch.Tensor) -> Tensors:
            arrays = dict(zip(evaluator.input_names, (tensor.numpy() for tensor in inputs), strict=False))
            return tuple(torch.tensor(array.copy()) for array in evaluator.run(None, arrays))

        return run


def runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        ort = import_module("onnxruntime")
    except ImportError:
        raise UnavailableError(
            "This backend needs ONNX Runtime. Install it: pip install onnxruntime onnxscript"
        ) from None
    ort.disable_telemetry_events()
    return ort


_BFLOAT16 = 16  # ONNX's number for it; NumPy has no such type


def _to_ort(tensor: torch.Tensor) -> Any:
    make = import_module("onnxruntime").OrtValue
    if tensor.dtype == torch.bfloat16:
        return make.ortvalue_from_numpy_with_onnx_type(tensor.view(torch.uint16).numpy(), _BFLOAT16)
    return make.ortvalue_from_numpy(tensor.numpy())


def _from_ort(value: Any) -> torch.Tensor:
    if value.element_type() != _BFLOAT16:
        return torch.from_numpy(value.numpy().copy())
    tensor = torch.empty(value.shape(), dtype=torch.bfloat16)
    ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor
