"""torch.compile."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import nn

from workbench.backends.eager import TorchDevice
from workbench.backends.protocol import EngineInfo, LoweringStep, Switch, Tensors
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS
from workbench.worker.device import DeviceProgram

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_STEPS = {
    "eager": "dynamo's capture",
    "aot_eager": "AOTAutograd",
    "aot_eager_decomp_partition": "Inductor's decompositions",
    "inductor": "Inductor's generated code",
}

_RECIPE = """\
import torch
{extra}

def load(model, inputs):
    compiled = torch.compile(model.to({on!r}), dynamic=False{arguments})
    return lambda *inputs: [y.cpu() for y in compiled(*[x.to({on!r}) for x in inputs])]
"""
_FALL_BACK = """\
from torch._inductor import decomposition, lowering

torch._inductor.config.force_disable_caches = True  # or code compiled earlier would be reused
for op in [{ops}]:
    decomposition.decompositions.pop(op, None)
    lowering.make_fallback(op, warn=False, override_decomp=True)
"""


@dataclass(frozen=True)
class Inductor:
    on: str = "cpu"  # the torch device
    mode: str = "default"
    options: Mapping[str, Any] | None = None  # torch._inductor.config entries
    compiler: str = "inductor"  # torch.compile's `backend`
    tf32: bool | None = None

    build_imports: ClassVar = ("torch._dynamo", "torch._inductor.compile_fx")
    first_call_seconds: ClassVar = 1800.0  # it compiles then

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise InputError(f"mode={self.mode} is unknown. Use one of: {', '.join(_MODES)}.")
        if self.options is not None and (self.mode != "default" or not isinstance(self.options, Mapping)):
            raise InputError("options must be a dict of Inductor's settings, and cannot be combined with mode.")

    @property
    def engine_info(self) -> EngineInfo:
        safe = ("on", "mode", "tf32")
        return dataclasses.replace(self._eager.engine_info, issue_form=FORMS["torch-compile"], safe_options=safe)

    @property
    def _eager(self) -> TorchDevice:
        return TorchDevice(self.on, self.tf32)

    @property
    def _arguments(self) -> dict[str, Any]:
        given = {"mode": self.mode, "options": self.options, "backend": self.compiler}
        return {key: value for key, value in given.items() if value not in (None, "default", "inductor")}

    def describe(self) -> Mapping[str, str]:
        return {**self._eager.describe(), "engine": f"torch {torch.__version__}, torch.compile ({self.compiler})"}

    def load(self, model: nn.Module, inputs: Tensors) -> _Compiled:
        self._eager.configure()
        config: Any = import_module("torch._dynamo.config")
        # Each of these would otherwise end in running eagerly, without a word.
        config.suppress_errors, config.recompile_limit, config.accumulated_recompile_limit = False, 4096, 4096
        program = DeviceProgram(model, self.on)
        program.model = torch.compile(program.model, dynamic=False, **self._arguments)  # type: ignore[assignment]
        return _Compiled(program)

    def recipe(self, extra: str = "") -> str:
        arguments = "".join(f", {key}={value!r}" for key, value in self._arguments.items())
        return _RECIPE.format(on=self.on, arguments=arguments, extra=extra + self._eager.settings())

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        lines = _FALL_BACK.format(ops=", ".join(f"torch.ops.{op}" for op in ops))
        title = f"Make Inductor call torch's own {', '.join(op.split('.')[1] for op in ops)}"
        return [(title, self.recipe(lines))] if ops else []

    def steps(self) -> Sequence[LoweringStep]:
        plain = dataclasses.replace(self, mode="default", options=None)
        return [
            LoweringStep(
                label,
                "pytorch/pytorch",
                Inductor,
                vars(self) if name == self.compiler else {**vars(plain), "compiler": name},
            )
            for name, label in _STEPS.items()
        ]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        return self._eager.switches(facts)


class _Compiled:
    def __init__(self, program: DeviceProgram) -> None:
        self._program = program
        self._counters = import_module("torch._dynamo.utils").counters

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        outputs = self._program(*inputs)
        if not self._counters["stats"]["unique_graphs"]:
            raise UnavailableError(
                "torch.compile captured none of this model, so it ran eagerly. Unset TORCHDYNAMO_DISABLE and "
                "TORCH_COMPILE_DISABLE, or remove what stops the capture."
            )
        return outputs

    def facts(self) -> Mapping[str, str]:
        breaks = sum(self._counters["graph_break"].values())
        return {"graphs": f"{self._counters['stats']['unique_graphs']} compiled, {breaks} graph breaks"}
