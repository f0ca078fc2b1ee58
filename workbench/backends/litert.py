"""Google's LiteRT, once TensorFlow Lite, on the CPU, through its converter litert-torch."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import nn

from workbench.backends.converted import ConvertedProgram, refuse_float64
from workbench.backends.protocol import WARM_UP, EngineInfo, LoweringPhase, Program, Tensors
from workbench.backends.pytorch.eager import processor_name
from workbench.backends.pytorch.exported import export_phases, installed_version
from workbench.backends.recipes.printer import print_recipe
from workbench.backends.recipes.rewrites import rewrite_workarounds, split_workarounds
from workbench.results.errors import InputError
from workbench.results.issue_forms import FORMS

if TYPE_CHECKING:
    from ai_edge_litert.interpreter import Interpreter

_CONVERTER = "google-ai-edge/litert-torch"
_RUNTIME = "google-ai-edge/LiteRT"
# From the plainest kernels to those that users get: LiteRT's name for each set, ours, and whose fault it would be.
_KERNELS = {
    "reference": ("BUILTIN_REF", "reference kernels", _CONVERTER),
    "builtin": ("BUILTIN_WITHOUT_DEFAULT_DELEGATES", "optimized kernels", _RUNTIME),
    "xnnpack": ("AUTO", "XNNPACK delegate", _RUNTIME),
}


@dataclass(frozen=True)
class LiteRt:
    kernels: str = "xnnpack"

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
            related_packages=("litert-converter", "jax"),
            variables=("LITERT_*",),
            device="cpu",
            dtype_changes={"int64": "int32", "float64": "float32"},
            refusals="Node number",
            safe_options=("kernels",),
            safe_to_preload=("litert_torch", "jax."),
            # litert-torch 0.10 needs a torch below 2.15.
            own_environment={"litert-torch": "0.10.0", "torch": "2.13.0"},
        )

    def describe(self) -> Mapping[str, str]:
        converter = installed_version("litert-torch", "litert")
        runtime = installed_version("ai-edge-litert", "litert")
        engine = f"LiteRT {runtime}, {_KERNELS[self.kernels][1]}, through litert-torch {converter}"
        return {"engine": engine, "device": processor_name()}

    def load(self, model: nn.Module, inputs: Tensors) -> Program:
        """`build` and `open` in one, as a script does it."""
        tflite = _convert(model, inputs)
        interpreter = self._start(tflite)
        return _caller(interpreter)

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        refuse_float64(inputs, "LiteRT")
        (folder / "model.tflite").write_bytes(_convert(model, inputs))

    def open(self, folder: Path) -> Program:
        interpreter = self._start((folder / "model.tflite").read_bytes())
        delegated, own = _placement(interpreter)
        if delegated or self.kernels != "xnnpack":
            return ConvertedProgram(_caller(interpreter), delegated or own, own if delegated else ())
        return ConvertedProgram(_caller(interpreter), own, facts={"XNNPACK": "took nothing, so LiteRT's kernels ran"})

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


def _convert(model: nn.Module, inputs: Tensors) -> bytes:
    import litert_torch

    return litert_torch.convert(model, inputs).model_content()


def _caller(interpreter: Interpreter) -> Program:
    runner = interpreter.get_signature_runner()
    # The converter narrows 64-bit inputs.
    dtypes = {name: details["dtype"] for name, details in runner.get_input_details().items()}

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        outputs = runner(
            **{f"args_{i}": x.numpy().astype(dtypes[f"args_{i}"], order="C") for i, x in enumerate(inputs)}
        )
        return [torch.tensor(outputs[f"output_{i}"]) for i in range(len(outputs))]

    return run


def _placement(interpreter: Interpreter) -> tuple[Counter[str], Counter[str]]:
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
