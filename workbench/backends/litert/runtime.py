"""LiteRT on the CPU. A model goes through its converter litert-torch, which a file has no need of."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from torch import nn

from workbench.backends.converted import (
    STATE_IS_RESET,
    ArrayProgram,
    ConvertedProgram,
    Placement,
    on_tensors,
    refuse_float64,
    without_converter,
)
from workbench.backends.protocol import WARM_UP, EngineInfo, LoweringPhase, Program, Switch, Tensors
from workbench.backends.pytorch.eager import processor_name
from workbench.backends.pytorch.exported import export_phases, installed, installed_version
from workbench.backends.recipes.printer import print_recipe
from workbench.backends.recipes.rewrites import rewrite_workarounds, split_workarounds
from workbench.formats.protocol import ModelFile
from workbench.formats.registry import copy_file, file_in, read_file
from workbench.formats.tflite.format import TFLITE
from workbench.formats.tflite.reading import DEFAULT_SIGNATURE, in_natural_order
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS

if TYPE_CHECKING:
    from ai_edge_litert.interpreter import Interpreter

_CONVERTER = "google-ai-edge/litert-torch"
RUNTIME = "google-ai-edge/LiteRT"
# From the plainest kernels to those that users get: LiteRT's name for each set, ours, and whose fault it would be.
_KERNELS = {
    "reference": ("BUILTIN_REF", "reference kernels", _CONVERTER),
    "builtin": ("BUILTIN_WITHOUT_DEFAULT_DELEGATES", "optimized kernels", RUNTIME),
    "xnnpack": ("AUTO", "XNNPACK delegate", RUNTIME),
}


@dataclass(frozen=True)
class LiteRt:
    kernels: str = "xnnpack"
    device: str | int = "cpu"  # Any other is the GPU accelerator's, which has a class of its own.

    file_formats: ClassVar = (TFLITE,)
    build_imports: ClassVar = ("litert_torch", f"{WARM_UP}.decompositions")
    build_settings: ClassVar = ()  # No option changes the converted file.

    def __post_init__(self) -> None:
        if self.kernels not in _KERNELS:
            raise InputError(f"kernels={self.kernels} is unknown. Use one of: {', '.join(_KERNELS)}.")

    @property
    def engine_info(self) -> EngineInfo:
        return EngineInfo(
            FORMS["litert"],
            packages=("litert-torch", "ai-edge-litert"),
            exporter=("litert-torch",),
            dynamic_files=True,
            related_packages=("litert-converter", "jax"),
            variables=("LITERT_*",),
            device="cpu",
            dtype_changes={"int64": "int32", "float64": "float32"},
            refusals="Node number",
            safe_options=("kernels", "device"),
            safe_to_preload=("litert_torch", "jax."),
            # litert-torch 0.10 needs a torch below 2.15.
            own_environment={"litert-torch": "0.10.0", "torch": "2.13.0"},
        )

    def describe(self) -> Mapping[str, str]:
        return {"engine": self._engine(_KERNELS[self.kernels][1]), "device": processor_name()}

    def describe_file(self, facts: Mapping[str, str], delegates: Sequence[str]) -> Mapping[str, str]:
        return without_converter(facts)

    def check_exporter(self) -> None:
        installed_version("litert-torch", "litert")

    def _engine(self, kernels: str) -> str:
        engine = f"LiteRT {installed_version('ai-edge-litert', 'litert')}, {kernels}"
        converter = installed("litert-torch")
        return f"{engine}, through litert-torch {converter}" if converter else engine

    def load(self, model: nn.Module, inputs: Tensors) -> Program:
        """`build` and `open` in one, as a script does it."""
        tflite = convert(model, inputs)
        return self._load_content(tflite)

    def load_file(self, file: Path | bytes) -> Program:
        tflite = file if isinstance(file, bytes) else Path(file).read_bytes()
        return self._load_content(tflite)

    def _load_content(self, tflite: bytes) -> Program:
        interpreter = self._start(tflite)
        run = _by_signature(interpreter)
        return on_tensors(run)

    def open_file(self, tflite: bytes) -> ArrayProgram:
        """For a file with no signature."""
        interpreter = self._start(tflite)
        return _by_position(interpreter)

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        if not installed("litert-torch"):
            raise UnavailableError("A file runs without litert-torch. To convert the model, leave out file=.")
        refuse_float64(inputs, "LiteRT")
        file_in(folder, TFLITE).write_bytes(convert(model, inputs))

    def adopt(self, path: Path, folder: Path) -> None:
        copy_file(read_file(path, TFLITE), file_in(folder, TFLITE), link=True)

    def open(self, folder: Path) -> Program:
        file = read_file(file_in(folder, TFLITE))
        run, placement = self._open(file)
        not_checked = []
        if file.parsed.keeps_state:
            not_checked.append(STATE_IS_RESET)
            run = functools.partial(self._run_afresh, file)
        if others := file.parsed.other_signatures:
            not_checked.append(f"The file's other signatures: {', '.join(others)}.")
        if type(self) is LiteRt and self.kernels == "xnnpack" and not placement()[0]:
            facts = {"XNNPACK": "took nothing, so LiteRT's kernels ran"}
            return ConvertedProgram(on_tensors(run), lambda: placement()[::-1], facts, not_checked)
        return ConvertedProgram(on_tensors(run), placement, not_checked=not_checked)

    def _run_afresh(self, file: ModelFile, *arrays: np.ndarray) -> list[np.ndarray]:
        """Nothing else resets a resource variable."""
        return self._open(file)[0](*arrays)

    def _open(self, file: ModelFile) -> tuple[ArrayProgram, Callable[[], Placement]]:
        interpreter = self._start(file.path.read_bytes())
        run = _by_signature(interpreter) if file.parsed.model.signatureDefs else _by_position(interpreter)
        if self.kernels != "xnnpack" or file.parsed.main:  # LiteRT lists the nodes of its first subgraph only.
            return run, lambda: (file.parsed.operator_counts(), Counter())
        return run, lambda: _placement(interpreter)

    def _start(self, tflite: bytes) -> Interpreter:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        interpreter = Interpreter(
            model_content=tflite,
            experimental_op_resolver_type=getattr(OpResolverType, self._resolver),
            experimental_default_delegate_latest_features=True,  # as litert-torch runs a model
        )
        interpreter.allocate_tensors()
        return interpreter

    def recipe(self) -> str:
        return print_recipe(self.load)

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        settings = []
        if self.kernels == "xnnpack":
            settings.append(("Turn off the XNNPACK delegate", LiteRt("builtin").recipe()))
        return [*rewrite_workarounds(self, ops), *settings, *split_workarounds(self, ops)]

    def node_switches(self, names: Sequence[str]) -> Sequence[Switch]:
        kinds = list(_KERNELS)
        found = []
        for kernels in reversed(kinds[: kinds.index(self.kernels)]):
            resolver, name, _ = _KERNELS[kernels]
            code = f"interpreter = Interpreter(path, experimental_op_resolver_type=OpResolverType.{resolver})"
            found.append(Switch("optimizer", f"taking LiteRT's own {name}", {"kernels": kernels}, code=code))
        return found

    def phases(self) -> Sequence[LoweringPhase]:
        phases = export_phases()[:1]
        for kernels, (_, name, project) in _KERNELS.items():
            options = vars(dataclasses.replace(self, kernels=kernels))
            if project == _CONVERTER:
                phases.append(LoweringPhase("litert-torch's conversion", project, LiteRt, options, "exporter"))
            else:
                phases.append(LoweringPhase(f"LiteRT's {name}", project, LiteRt, options))
            if kernels == self.kernels:
                break
        return phases

    @property
    def _resolver(self) -> str:
        return _KERNELS[self.kernels][0]


def convert(model: nn.Module, inputs: Tensors) -> bytes:
    import litert_torch

    return litert_torch.convert(model, inputs).model_content()


def _by_signature(interpreter: Interpreter) -> ArrayProgram:
    keys = interpreter.get_signature_list()
    runner = interpreter.get_signature_runner(DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in keys else min(keys))
    inputs = runner.get_input_details()

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        # The converter narrows 64-bit inputs.
        pairs = zip(in_natural_order(inputs), arrays, strict=True)
        outputs = runner(**{name: x.astype(inputs[name]["dtype"]) for name, x in pairs})
        return [outputs[name] for name in in_natural_order(outputs)]

    return run


def _by_position(interpreter: Interpreter) -> ArrayProgram:
    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        inputs = list(zip(interpreter.get_input_details(), arrays, strict=True))
        for port, x in inputs:
            interpreter.resize_tensor_input(port["index"], x.shape)
        interpreter.allocate_tensors()
        for port, x in inputs:
            interpreter.set_tensor(port["index"], x.astype(port["dtype"]))
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

    return run


def _placement(interpreter: Interpreter) -> Placement:
    """The operators that a delegate has taken, and the rest. LiteRT lists them all, and then the delegate's calls."""
    nodes = interpreter._get_ops_details()
    producers = {int(tensor): node for node in nodes for tensor in node["outputs"]}
    pending = [output["index"] for output in interpreter.get_output_details()]
    seen = {}
    while pending:
        node = producers.get(int(pending.pop()))
        if node and node["index"] not in seen:
            seen[node["index"]] = node
            pending += list(node["inputs"])
    operators = [node for node in nodes if node["op_name"] != "DELEGATE"]
    delegated = Counter(node["op_name"] for node in operators if node["index"] not in seen)
    return delegated, Counter(node["op_name"] for node in operators) - delegated
