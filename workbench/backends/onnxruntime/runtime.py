"""ONNX Runtime, through torch's ONNX exporter."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import nn

from workbench.backends.executorch.layouts import InputLayouts
from workbench.backends.onnxruntime.passes import DISABLE_PASSES, PASSES
from workbench.backends.onnxruntime.placement import CPU, RECORD_PLACEMENT, PlacedNode, assigned_nodes, profiled_nodes
from workbench.backends.onnxruntime.precision import ProviderPrecision, precision_of
from workbench.backends.protocol import (
    ONE_THREAD,
    WARM_UP,
    EngineInfo,
    LoweringPhase,
    Program,
    Switch,
    Tensors,
    check_switch,
)
from workbench.backends.pytorch.eager import processor_name
from workbench.backends.pytorch.exported import (
    Decomposition,
    decomposition_workarounds,
    export,
    export_phases,
    installed_version,
)
from workbench.backends.quantizers import OnnxRuntimeInt8
from workbench.backends.recipes.printer import print_recipe
from workbench.formats.onnx.format import ONNX
from workbench.formats.registry import copy_file, file_in, read_file
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtValue, SessionOptions
    from torch.onnx import ONNXProgram

LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
SMALLEST_MODEL = '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Relu(x) }'

# Torch's exporter gives a complex tensor as a real one with a last dimension of 2.
COMPLEX_AS_PAIRS = {"complex64": "float32", "complex128": "float64"}

_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}
_PLAIN_EXPORT = "Export with optimize=False"
_PLAIN_SESSION = "Turn off graph optimizations"
_UNOPTIMIZED = Switch(
    "optimizer",
    "turning off graph optimizations",
    {"optimization": "none"},
    code="options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL",
)
_ERRORS_ONLY = 3  # a log severity
_BFLOAT16 = 16  # ONNX's number for it


@dataclass(frozen=True)
class OnnxRuntime:
    """A subclass for another way to reach a provider overrides `describe` and `start`."""

    provider: str = CPU
    provider_options: Mapping[str, object] | None = None
    optimization: str = "all"
    arena: bool = True
    disabled_optimizers: str = ""  # ONNX Runtime's names for them, joined by "+"

    build_imports: ClassVar = (
        "torch._dynamo",
        "torch.onnx._internal.exporter._compat",
        "onnxscript.optimizer",
        f"{WARM_UP}.decompositions",
        f"{WARM_UP}.onnx",
    )
    file_formats: ClassVar = (ONNX,)
    quantizers: ClassVar = {
        "int8": OnnxRuntimeInt8(),
        "int8-full": OnnxRuntimeInt8(unsigned=True),
        "int8-reduced": OnnxRuntimeInt8(reduce_range=True),
    }
    build_settings: ClassVar = ()  # no option changes the exported file

    def __post_init__(self) -> None:
        check_switch("arena", self.arena)
        if self.optimization not in LEVELS:
            raise InputError(f"optimization={self.optimization} is unknown. Use one of: {', '.join(LEVELS)}.")
        if self.provider_options is not None and not isinstance(self.provider_options, Mapping):
            raise InputError("provider_options must be a dict, such as provider_options={'device_id': 0}.")

    @property
    def engine_info(self) -> EngineInfo:
        index = (self.provider_options or {}).get("device_id")
        return EngineInfo(
            FORMS["onnxruntime"],
            packages=("onnxruntime", "onnx", "onnxscript"),
            related_packages=("onnxruntime-*",),
            variables=("ORT_*",),
            device=f"{self._kind}:{index}" if index else self._kind,
            computes_in=self._precision.computes_in,
            narrowed_by=self._precision.narrowed_by,
            dtype_changes=COMPLEX_AS_PAIRS,
            refusals="Non-zero status code returned while running",  # others are about the inputs that we passed
            no_telemetry=_NO_TELEMETRY,
            safe_options=("provider", "optimization", "chip"),
            safe_to_preload=("onnxscript",),
            built_against_torch=False,
            dynamic_shapes=True,
        )

    def describe(self) -> Mapping[str, str]:
        engine = f"ONNX Runtime {self.version()}"
        import onnxruntime

        available = {name.lower(): name for name in onnxruntime.get_available_providers()}
        if (provider := available.get(self._lower_name)) is None:
            raise UnavailableError(
                f"This ONNX Runtime has no provider {self.provider}; it has {', '.join(available.values())}. "
                "Install the vendor's build of onnxruntime, or pass python=PATH for an environment that has it."
            )
        device = processor_name() if provider == CPU else f"the device of {provider}"
        return {"engine": f"{engine}, {provider}", "device": device}

    def check_exporter(self) -> None:
        installed_version("onnxscript", "onnxruntime")

    def version(self) -> str:
        os.environ.update(_NO_TELEMETRY)
        try:
            import onnxruntime  # vendors publish it under other names, so its metadata cannot be asked
        except ImportError:
            raise UnavailableError("This backend needs ONNX Runtime. Install it: pip install onnxruntime") from None
        onnxruntime.disable_telemetry_events()
        return str(onnxruntime.__version__)

    def load(
        self, model: nn.Module, inputs: Tensors, *, decompose: Decomposition | None = None, optimize: bool = True
    ) -> Program:
        """`build` and `open` in one, as a script does it."""
        converted = convert(model, inputs, decompose=decompose, optimize=optimize)
        options = self.make_options()
        with tempfile.TemporaryDirectory() as folder:
            onnx_model = Path(folder, "model.onnx")
            converted.save(onnx_model)
            session = self.start(onnx_model, options)
        return caller(session)

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        convert(model, inputs).save(file_in(folder, ONNX), external_data=True)

    def adopt(self, path: Path, folder: Path) -> None:
        copy_file(read_file(path, ONNX), file_in(folder, ONNX), link=True)

    def load_file(self, onnx_model: Path | bytes) -> Program:
        options = self.make_options()
        session = self.start(onnx_model, options)
        return caller(session)

    def open_file(self, onnx_model: Path | bytes) -> Callable[..., object]:
        options = self.make_options()
        session = self.start(onnx_model, options)
        names = [x.name for x in session.get_inputs()]
        return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))

    def open(self, folder: Path) -> Program:
        self.describe()
        options = self.make_options()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ERRORS_ONLY
        options.add_session_config_entry(RECORD_PLACEMENT, "1")
        return _OnnxProgram(lambda: self.start(file_in(folder, ONNX), options), options)

    def make_options(self) -> SessionOptions:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if self.optimization != "all":
            options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, self._level)
        if not self.arena:
            options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
        if self.disabled_optimizers:
            options.add_session_config_entry(DISABLE_PASSES, self._disabled)
        return options

    def start(self, onnx_model: Path | bytes, options: SessionOptions) -> InferenceSession:
        """A session whose first provider is the one under test."""
        import onnxruntime

        if self._kind == "cpu" and not self.provider_options:
            return onnxruntime.InferenceSession(onnx_model, options, [CPU])
        provider = {name.lower(): name for name in onnxruntime.get_available_providers()}[self._lower_name]
        providers = [(provider, self.provider_options or {})]
        session = onnxruntime.InferenceSession(onnx_model, options, providers, enable_fallback=False)
        if provider not in session.get_providers():
            raise UnavailableError(f"ONNX Runtime could not start {provider}, and took the CPU. Check its driver.")
        return session

    def recipe(self) -> str:
        return print_recipe(self.load)

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        found = decomposition_workarounds(self.load, ops)
        if self.optimization != "none":
            found.append((_PLAIN_SESSION, self.unoptimized().recipe()))
        return [*found, (_PLAIN_EXPORT, print_recipe(self.load, optimize=False))]

    @property
    def optimizer_passes(self) -> Sequence[str]:
        if self.optimization == "none":
            return []
        return [name for name in PASSES if name not in self._disabled.split(";")]

    def turning_off(self, passes: Sequence[str]) -> Switch:
        names = ";".join(filter(None, [self._disabled, *passes]))
        code = f'options.add_session_config_entry("{DISABLE_PASSES}", {names!r})  # on the SessionOptions'
        title = f"turning off ONNX Runtime's {' and '.join(passes)}"
        return Switch("optimizer", title, {"disabled_optimizers": names}, code=code)

    def node_switches(self, names: Sequence[str]) -> Sequence[Switch]:
        return [] if self.optimization == "none" else [_UNOPTIMIZED]

    def unoptimized(self) -> OnnxRuntime:
        return dataclasses.replace(self, optimization="none")

    def phases(self) -> Sequence[LoweringPhase]:
        ours = "microsoft/onnxruntime"
        as_given = {"optimization": self.optimization, "disabled_optimizers": self.disabled_optimizers}
        phases = [
            *export_phases()[:1],
            LoweringPhase(
                "the conversion to ONNX", "pytorch/pytorch", OnnxEvaluatorBackend, {"optimize": False}, "exporter"
            ),
            LoweringPhase(
                "onnxscript's optimizer",
                "microsoft/onnxscript",
                OnnxEvaluatorBackend,
                {},
                "exporter",
                turned_off_by=_PLAIN_EXPORT,
            ),
            LoweringPhase("ONNX Runtime's CPU kernels", ours, OnnxRuntime, {"optimization": "none"}),
        ]
        if self.optimization != "none":
            label = "ONNX Runtime's graph optimizations"
            phases.append(
                LoweringPhase(label, ours, OnnxRuntime, as_given, optimizes=True, turned_off_by=_PLAIN_SESSION)
            )
        if type(self) is not OnnxRuntime or self._kind != "cpu":
            phases.append(LoweringPhase("the execution provider", ours, type(self), vars(self), optimizes=True))
        return phases

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        found = [dataclasses.replace(ONE_THREAD, code="options.intra_op_num_threads = 1")]
        if self.arena:
            code = "options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False"
            found.append(Switch("memory", "turning off memory pooling", {"arena": False}, code=code))
        return [*found, *filter(None, [self._precision.switch])]

    @property
    def _precision(self) -> ProviderPrecision:
        return precision_of(self._kind, self.provider_options or {})

    @property
    def _kind(self) -> str:
        return self.provider.lower().removesuffix("executionprovider")

    @property
    def _lower_name(self) -> str:
        """Only the installed runtime knows how it spells the provider's name."""
        return f"{self._kind}executionprovider"

    @property
    def _disabled(self) -> str:
        return str(self.disabled_optimizers).replace("+", ";")

    @property
    def _level(self) -> str:
        return LEVELS[self.optimization]


def convert(
    model: nn.Module, inputs: Tensors, *, decompose: Decomposition | None = None, optimize: bool = True
) -> ONNXProgram:
    program = export(model, inputs, decompose=decompose)
    if not optimize:
        return torch.onnx.export(program, verbose=False, optimize=False)  # type: ignore[return-value]
    return torch.onnx.export(program, verbose=False)  # type: ignore[return-value]


def caller(session: InferenceSession) -> Program:
    names = [x.name for x in session.get_inputs()]
    return lambda *xs: [torch.tensor(y) for y in session.run(None, {n: xs[i].numpy() for i, n in enumerate(names)})]


class _OnnxProgram:
    def __init__(self, start: Callable[[], InferenceSession], options: SessionOptions) -> None:
        self._start, self._options = start, options
        self._session = session = start()
        self._latest: Sequence[torch.Tensor] = ()
        self._nodes: list[PlacedNode] | None = None
        self._layouts = InputLayouts([None] * len(session.get_inputs()), "ONNX has only contiguous tensors")
        self.not_checked = self._layouts.not_checked
        types = {value.type for value in (*session.get_inputs(), *session.get_outputs())}
        self._run = self._run_with_bfloat16 if "tensor(bfloat16)" in types else caller(session)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        self._latest = self._layouts.fit(inputs)
        return self._run(*self._latest)

    def placement(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        if self._nodes is None:
            can_tell = hasattr(self._session, "get_provider_graph_assignment_info")
            self._nodes = (
                assigned_nodes(self._session) if can_tell else profiled_nodes(self._options, self._start_and_run)
            )
        on_engine, fell_back = Counter[str](), Counter[str]()
        for node in self._nodes:
            if not node.op_type.startswith("Memcpy"):
                (on_engine if node.provider == self._session.get_providers()[0] else fell_back)[node.op_type] += 1
        return on_engine, fell_back

    def _start_and_run(self) -> InferenceSession:
        again = _OnnxProgram(self._start, self._options)
        again(*self._latest)
        return again._session

    def _run_with_bfloat16(self, *inputs: torch.Tensor) -> Tensors:
        """NumPy has no such type, so its bits go in and out as they are."""
        names = [argument.name for argument in self._session.get_inputs()]
        values = self._session.run_with_ort_values(None, dict(zip(names, map(_to_ort, inputs), strict=True)))
        return tuple(map(_from_ort, values))


@dataclass(frozen=True)
class OnnxEvaluatorBackend(OnnxRuntime):
    """The converted graph in ONNX's own reference evaluator. It tells the converter's faults from the runtime's."""

    optimize: bool = True  # The exporter runs onnxscript's optimizer.

    @property
    def build_settings(self) -> Mapping[str, object]:  # type: ignore[override]
        return {"optimize": self.optimize}

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        convert(model, inputs, optimize=self.optimize).save(file_in(folder, ONNX), external_data=True)

    def open(self, folder: Path) -> Program:
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(str(file_in(folder, ONNX)))

        def run(*inputs: torch.Tensor) -> Tensors:
            arrays = dict(zip(evaluator.input_names, (tensor.numpy() for tensor in inputs), strict=False))
            return tuple(torch.tensor(array.copy()) for array in evaluator.run(None, arrays))

        return run


def _to_ort(tensor: torch.Tensor) -> OrtValue:
    from onnxruntime import OrtValue

    if tensor.dtype == torch.bfloat16:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(tensor.view(torch.uint16).numpy(), _BFLOAT16)
    return OrtValue.ortvalue_from_numpy(tensor.numpy())


def _from_ort(value: OrtValue) -> torch.Tensor:
    if value.element_type() != _BFLOAT16:
        return torch.from_numpy(value.numpy().copy())
    tensor = torch.empty(value.shape(), dtype=torch.bfloat16)
    ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor
