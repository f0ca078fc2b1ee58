"""ExecuTorch with its own CPU kernels. Each delegate is a subclass in a file of its own."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from workbench.audit import audit, read_signature
from workbench.backends.eager import processor
from workbench.backends.exported import EXPORT, Exported, export_steps, installed, rewrites
from workbench.backends.protocol import ONE_THREAD, EngineInfo, LoweringStep, Program, Switch, Tensors
from workbench.backends.remote.logs import BUILD_GUIDE
from workbench.backends.remote.runner import Runner
from workbench.numerics.formats import parse_dtype
from workbench.numerics.layout import Layout, restride
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS

PROJECT = "pytorch/executorch"
_TRANSPORT = ("serial", "host", "port", "identity", "config", "folder")

_RECIPE = """\
{head}import torch
{imports}from executorch.exir import to_edge_transform_and_lower
{tail}

def load(model, inputs):
{export}    pte = to_edge_transform_and_lower(program{partitioner}).to_executorch().buffer
{run}"""
_IN_PYTHON = """\
    loaded = Runtime.get().load_program(pte)
    return lambda *inputs: loaded.load_method("forward").execute(inputs)
"""
_LOCAL_RUNNER = """\
    folder, like = pathlib.Path(tempfile.mkdtemp()), model(*inputs)
    (folder / "model.pte").write_bytes(pte)

    def run(*inputs):
        for i, x in enumerate(inputs):
            x.permute(x.dim_order()).numpy().tofile(folder / f"in{i}")
        files = ",".join(f"in{i}" for i in range(len(inputs)))
        command = [RUNNER, "--model_path=model.pte", f"--inputs={files}", "--output_file=out"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        raw = [bytearray((folder / f"out-{i}.bin").read_bytes()) for i in range(len(like))]
        return [torch.frombuffer(b, dtype=y.dtype).reshape(y.shape) for b, y in zip(raw, like)]

    return run
"""


@dataclass(frozen=True)
class ExecuTorch:
    runner: str | None = None
    via: str | None = None
    serial: str | None = None
    host: str | None = None
    port: int | None = None
    identity: str | None = None
    config: str | None = None
    folder: str | None = None

    name: ClassVar = "executorch"
    delegate: ClassVar[str | None] = None  # the backend id that the runtime must have
    build_imports: ClassVar[Sequence[str]] = ("executorch.exir", "torchao.quantization")

    def __post_init__(self) -> None:
        if self.runner:
            self._runner()
        elif given := [key for key in ("via", *_TRANSPORT) if getattr(self, key)]:
            raise InputError(f"{given[0]}= needs runner=PATH, an executor_runner built for that machine.")

    @property
    def engine_info(self) -> EngineInfo:
        return EngineInfo(
            FORMS["executorch"],
            packages=("executorch",),
            variables=("ET_*", "ETVK_*", "EXECUTORCH_*", "XNNPACK_*"),
            device=f"{self.via}:{self.host or self.serial or 0}" if self.via else "cpu",
            device_variables=("ANDROID_SERIAL",) if self.via == "adb" else (),
            safe_options=(),
            safe_to_preload=("executorch.exir", "executorch.backends"),
        )

    @property
    def build_settings(self) -> Mapping[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("runner", "via", *_TRANSPORT)}

    def partitioners(self) -> list[Any]:
        return []

    def partitioner_source(self) -> tuple[str, str]:
        """Import lines, and the expression that `partitioners` stands for."""
        return "", ""

    def describe(self) -> Mapping[str, str]:
        kernels = (
            self.delegate.removesuffix("Backend").replace("Xnnpack", "XNNPACK") if self.delegate else "CPU kernels"
        )
        engine = f"ExecuTorch {installed('executorch', self.name)}, {kernels}"
        if self.runner:
            return {"engine": f"{engine}, through {Path(self.runner).name}", **self._runner().describe()}
        if self.delegate and not _runtime().backend_registry.is_available(self.delegate):
            raise UnavailableError(
                f"This executorch has no {kernels} runtime; the published wheels have none for Vulkan. Build an "
                f"executor_runner with it ({BUILD_GUIDE}) and pass {self.name},runner=PATH."
            )
        return {"engine": engine, "device": processor()}

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        logging.disable(logging.WARNING)
        program = torch.export.export(model, tuple(map(_as_executorch_takes_it, inputs)))
        edge = import_module("executorch.exir").to_edge_transform_and_lower(program, partitioner=self.partitioners())
        with (folder / "model.pte").open("wb") as file:
            edge.to_executorch().write_to_file(file)
        self._note_placement(folder)

    def adopt(self, path: Path, folder: Path) -> None:
        needed = set(read_signature(path).backends)
        if needed - {self.delegate} & {"VulkanBackend", "XnnpackBackend"} and self.delegate not in needed:
            fitting = "executorch-vulkan" if "VulkanBackend" in needed else "executorch-xnnpack"
            raise InputError(f"{path.name} is lowered to {' and '.join(sorted(needed))}. Run it on {fitting}.")
        shutil.copyfile(path, folder / "model.pte")
        self._note_placement(folder)

    def open(self, folder: Path) -> Program:
        path, placement = folder / "model.pte", json.loads((folder / "placement.json").read_text())
        signature = read_signature(path)
        inputs, outputs = (
            [(spec.shape, parse_dtype(spec.dtype), spec.dim_order) for spec in side if spec.is_tensor]
            for side in (signature.inputs, signature.outputs)
        )
        program: Any = (
            self._runner().open(path, inputs, outputs, timeout=86400, method=signature.method)  # the caller times it
            if self.runner
            else _InPython(path, signature.method, [order for _, _, order in inputs])
        )
        program.placement = lambda: placement
        return program

    def recipe(self, export: str = EXPORT) -> str:
        imports, partitioner = self.partitioner_source()
        head, tail, run = "", "from executorch.runtime import Runtime\n", _IN_PYTHON
        if self.runner and self.via:
            head = "\n".join(self._runner().recipe_lines()) + "\n\n\n"
            tail, run = "", "    return load_pte(pte, inputs, model(*inputs))\n"
        elif self.runner:
            head, run = "import os\nimport pathlib\nimport subprocess\nimport tempfile\n\n", _LOCAL_RUNNER
            path = os.path.abspath(shutil.which(self.runner) or self.runner)
            tail = f'\nRUNNER = os.environ.get("EXECUTOR_RUNNER", os.path.expanduser({path!r}))\n'
        partitioner = f", partitioner=[{partitioner}]" if partitioner else ""
        return _RECIPE.format(head=head, imports=imports, tail=tail, export=export, partitioner=partitioner, run=run)

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        return [(title, self.recipe(lines)) for title, lines in rewrites(ops)]

    def steps(self) -> Sequence[LoweringStep]:
        steps = [*export_steps(), LoweringStep("ExecuTorch's edge passes", PROJECT, Exported, {"upto": "edge"})]
        if self.delegate or self.runner:
            steps.append(LoweringStep("ExecuTorch's CPU kernels", PROJECT, ExecuTorch))
        label = f"the {self.name.partition('-')[2]} delegate" if self.delegate else "ExecuTorch's CPU kernels"
        label = label.replace("xnnpack", "XNNPACK").replace("vulkan", "Vulkan")
        return [*steps, LoweringStep(label + " in the runner" * bool(self.runner), PROJECT, type(self), vars(self))]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        code = "executorch.extension.pybindings.portable_lib._unsafe_reset_threadpool(1)"
        return [] if self.runner else [dataclasses.replace(ONE_THREAD, code=code)]

    def _runner(self) -> Runner:
        assert self.runner
        options = {key: getattr(self, key) for key in _TRANSPORT if getattr(self, key) is not None}
        # A local runner inherits this process's variables. Another machine gets those that were given for the backend.
        given = os.environ.get("WORKBENCH_GIVEN_VARIABLES", "").split() if self.via else []
        return Runner(self.runner, self.via, env={name: os.environ[name] for name in given}, **options)

    def _note_placement(self, folder: Path) -> None:
        path = folder / "model.pte"
        method = read_signature(path).method
        on_engine, fell_back = Counter[str](), Counter[str]()
        for part in next(m for m in audit(path).methods if m.name == method).partitions:
            names = [part.backend] if part.operators is None else [operator.name for operator in part.operators]
            (on_engine if self.delegate in (None, part.backend) else fell_back).update(names)
        (folder / "placement.json").write_text(json.dumps([on_engine, fell_back]))


class _InPython:
    def __init__(self, path: Path, method: str, orders: Sequence[Sequence[int]]) -> None:
        if torch.get_num_threads() == 1:
            import_module("executorch.extension.pybindings.portable_lib")._unsafe_reset_threadpool(1)
        self._program = _runtime().load_program(path)
        self._method, self._orders = self._program.load_method(method), orders

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        # The runtime accepts another layout than was exported, and misreads it: pytorch/executorch#21837.
        laid_out = [
            restride(tensor, Layout.dense(tensor.shape, tensor.dtype, order).stride)
            for tensor, order in zip(inputs, self._orders, strict=True)
        ]
        return [value for value in self._method.execute(laid_out) if isinstance(value, torch.Tensor)]


def _runtime() -> Any:
    runtime = import_module("executorch.runtime").Runtime.get()
    import_module("executorch.kernels.quantized")
    return runtime


def _as_executorch_takes_it(tensor: torch.Tensor) -> torch.Tensor:
    channels_last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
    order = (0, 2, 3, 1) if channels_last else None
    return restride(tensor, Layout.dense(tensor.shape, tensor.dtype, order).stride)
