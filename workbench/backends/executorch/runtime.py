"""ExecuTorch with its own CPU kernels. Each delegate is a subclass in a file of its own."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from workbench.backends.dataflow import Dataflow, PlacedOperator
from workbench.backends.executorch.blocklist import taken_anyway
from workbench.backends.executorch.dataflow import dataflow_of
from workbench.backends.executorch.delegates import check_delegates, check_registered, with_delegates
from workbench.backends.executorch.layouts import InputLayouts
from workbench.backends.executorch.remote.logs import BUILD_GUIDE
from workbench.backends.executorch.remote.program import RunnerProgram
from workbench.backends.executorch.remote.runner import Runner
from workbench.backends.executorch.remote.variables import given_variables
from workbench.backends.protocol import ONE_THREAD, WARM_UP, EngineInfo, LoweringPhase, Program, Switch, Tensors
from workbench.backends.pytorch.eager import processor_name
from workbench.backends.pytorch.exported import (
    Decomposition,
    Exported,
    decomposition_workarounds,
    export,
    export_phases,
    installed_version,
    name_list,
    short_names,
)
from workbench.backends.recipes.keeping_off import ON_PLACEMENT
from workbench.backends.recipes.printer import print_recipe
from workbench.formats.protocol import ModelFile
from workbench.formats.pte.audit import read_signature
from workbench.formats.pte.audit.api import first_method
from workbench.formats.pte.audit.declared import CPU
from workbench.formats.pte.data_files import SUFFIX as DATA_SUFFIX
from workbench.formats.pte.data_files import merge
from workbench.formats.pte.format import PTE
from workbench.formats.registry import copy_file, file_in, read_file
from workbench.numerics.formats import parse_dtype
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS

if TYPE_CHECKING:
    from executorch.exir import ExecutorchProgramManager
    from executorch.exir.backend.partitioner import Partitioner
    from executorch.exir.schema import ExecutionPlan

PROJECT = "pytorch/executorch"
_TRANSPORT = ("serial", "host", "port", "identity", "config", "folder")

# From Python, and from a runner. The codes left out are those of runtime/core/error.h for what is not supported or
# not implemented, for a missing operator, and for memory or resources that could not be had.
_REFUSALS = r"(execute\(\) failed with error|Execution of method \S+ failed with status) 0x(?!(10|11|14|21|25|31)\b)"
_CHOICES = "choices.json"  # beside a user's .pte: what its `ChosenMethod` says
_DATAFLOW = "dataflow.json"
_REMARK = "remark.txt"  # a sentence on the placement, beside the .pte
# In ExecuTorch 1.6.0, checking the edge dialect fixes a dynamic size at an operator that gives a list of tensors.
_GIVE_LISTS = ("chunk", "split", "unbind")
_UNVERIFIED = "unverified"  # a file that marks a build
_WHY_UNVERIFIED = "not checked (_check_ir_validity=False), since that check can make the dynamic sizes static"
_RUNNERS_RELEASE = "not known, since a runner does not tell it. The one that is named is installed here, and exports."
_UNTIMED = 86400  # seconds for a runner's call: the process that asked for it keeps the time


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
    threads: int | None = dataclasses.field(default=None, kw_only=True)
    method: str | None = dataclasses.field(default=None, kw_only=True)  # of the user's file
    data: str | None = dataclasses.field(default=None, kw_only=True)  # its .ptd

    name: ClassVar = "executorch"
    kernels: ClassVar = "CPU kernels"  # as reports name what computes
    delegate: ClassVar[str | None] = None  # the backend id that the runtime must have
    file_formats: ClassVar = (PTE,)
    build_imports: ClassVar[Sequence[str]] = ("executorch.exir", "torchao.quantization", f"{WARM_UP}.decompositions")

    def __post_init__(self) -> None:
        if self.runner:
            _ = self._runner  # which checks its options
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
            refusals=_REFUSALS,
            safe_options=("method",),
            returns_changed_inputs=True,
            dynamic_shapes=not self.runner,  # A runner reads and writes files with no shapes, at the upper bounds.
            keeps_state=True,
            safe_to_preload=("executorch.exir", "executorch.backends"),
        )

    @property
    def build_settings(self) -> Mapping[str, object]:
        of_a_run = ("runner", "via", "threads", "method", "data", *_TRANSPORT)
        return {key: value for key, value in vars(self).items() if key not in of_a_run}

    def before_lowering(self, program: ExportedProgram) -> ExportedProgram:
        return program

    def partitioners(self) -> list[Partitioner]:
        return []

    def describe(self) -> Mapping[str, str]:
        engine = f"ExecuTorch {installed_version('executorch', self.name)}, {self.kernels}"
        if self.runner:
            engine += f", through {Path(self.runner).name}"
            return {"engine": engine, "runner's release": _RUNNERS_RELEASE, **self._runner.describe()}
        from executorch.runtime import Runtime

        if self.delegate and not Runtime.get().backend_registry.is_available(self.delegate):
            raise UnavailableError(
                f"This executorch has no {self.kernels} runtime; the published wheels have none for Vulkan. Build an "
                f"executor_runner with it ({BUILD_GUIDE}) and pass {self.name},runner=PATH."
            )
        return {"engine": engine, "device": processor_name()}

    def load(self, model: nn.Module, inputs: Tensors, *, decompose: Decomposition | None = None) -> Program:
        """`build` and `open` in one, as a script does it."""
        inputs = tuple(map(_dense, inputs))
        lowered = self._lower(model, inputs, decompose=decompose)
        pte = lowered.buffer
        if not self.runner:
            return _load_in_python(pte)
        plan = lowered.executorch_program.execution_plan[0]
        return self._load_in_runner(pte, plan)

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        logging.disable(logging.WARNING)
        # Trying the check first would double the minutes that a language model takes to lower.
        if unverified := getattr(model, "sizes_are_ours", False):
            (folder / _UNVERIFIED).touch()
        lowered = self._lower(model, tuple(map(_dense, inputs)), verify=not unverified)
        with file_in(folder, PTE).open("wb") as file:
            lowered.write_to_file(file)
        self._note_placement(read_file(file_in(folder, PTE)), folder, _delegated(lowered))
        flow = dataflow_of(lowered.exported_program(), outside_is_engine=not self.delegate)
        (folder / _DATAFLOW).write_text(json.dumps(flow))
        if taken := taken_anyway(lowered, name_list(getattr(self, "blocklist", ()))):
            remark = f"In spite of blocklist=, {self.kernels} computes {', '.join(taken)}, wholly or in part."
            (folder / _REMARK).write_text(remark)

    def dataflow(self, folder: Path) -> Dataflow | None:
        if not (folder / _DATAFLOW).exists():  # The user's own export wrote it.
            return None
        operators, outputs = json.loads((folder / _DATAFLOW).read_text())
        return Dataflow([PlacedOperator(*each) for each in operators], outputs)

    def _lower(
        self, model: nn.Module, inputs: Tensors, *, decompose: Decomposition | None = None, verify: bool = True
    ) -> ExecutorchProgramManager:
        from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

        program = export(model, inputs, decompose=decompose)
        if not verify:
            config = EdgeCompileConfig(_check_ir_validity=False)
            program = self.before_lowering(program)
            partitioners = self.partitioners()
            return to_edge_transform_and_lower(program, partitioner=partitioners, compile_config=config).to_executorch()
        if not self.delegate:
            return to_edge_transform_and_lower(program).to_executorch()
        program = self.before_lowering(program)
        partitioners = self.partitioners()
        return to_edge_transform_and_lower(program, partitioner=partitioners).to_executorch()

    def _load_unverified(self, model: nn.Module, inputs: Tensors, *, verify: bool = False) -> Program:
        """A recipe can pass on only the keywords that it was given, so `verify` is one."""
        inputs = tuple(map(_dense, inputs))
        lowered = self._lower(model, inputs, verify=verify)
        pte = lowered.buffer
        return _load_in_python(pte)

    def adopt(self, path: Path, folder: Path) -> None:
        file = read_file(path, PTE)
        check_delegates(file, self.delegate)
        copy = copy_file(file, file_in(folder, PTE), link=True)
        if len(copy.data) > 1:
            merge(file.data.values(), copy.path.with_suffix(".merged"))
            copy.path.with_suffix(".merged").replace(copy.path.with_suffix(DATA_SUFFIX))
        chosen = file.parsed
        (folder / _CHOICES).write_text(json.dumps([chosen.method.name, chosen.keeps_state, chosen.left_out]))
        self._note_placement(file, folder)

    def describe_file(self, facts: Mapping[str, str], delegates: Sequence[str]) -> Mapping[str, str]:
        return with_delegates(facts, self.kernels, self.delegate, delegates)

    def load_file(self, file: Path | bytes) -> Program:
        from executorch.exir._serialize._program import deserialize_pte_binary

        pte = Path(file).read_bytes() if isinstance(file, str | Path) else bytes(file)
        plans = deserialize_pte_binary(pte).program.execution_plan
        plan = next((each for each in plans if each.name == self._method), None)
        plan = plan or max(plans, key=lambda each: len(each.inputs))
        if not self.runner:
            return _load_method(pte, plan.name)
        return self._load_in_runner(pte, plan)

    def open_file(self, file: Path | bytes) -> Callable[..., list[np.ndarray]]:
        run = self.load_file(file)
        return lambda *arrays: [output.numpy() for output in run(*map(torch.from_numpy, arrays))]

    def _load_in_runner(self, pte: bytes, plan: ExecutionPlan) -> Program:
        from executorch.exir.tensor import get_scalar_type

        sides = [[plan.values[index].val for index in side] for side in (plan.inputs, plan.outputs)]
        takes, gives = [
            [(t.sizes, get_scalar_type(t.scalar_type), t.dim_order) if hasattr(t, "sizes") else None for t in side]
            for side in sides
        ]
        return self._runner.standalone.load(pte, plan.name, takes, gives)

    def open(self, folder: Path) -> Program:
        path = file_in(folder, PTE)
        placement = json.loads((folder / "placement.json").read_text())
        method, keeps_state, left_out = None, True, []
        if (folder / _CHOICES).exists():
            method, keeps_state, left_out = json.loads((folder / _CHOICES).read_text())
        signature = read_signature(path, method=method)
        data = path.with_suffix(DATA_SUFFIX) if path.with_suffix(DATA_SUFFIX).exists() else None
        inputs, outputs = (
            [(spec.shape, parse_dtype(spec.dtype), spec.dim_order) if spec.is_tensor else None for spec in side]
            for side in (signature.inputs, signature.outputs)
        )
        layouts = InputLayouts(
            [order for _, _, order in filter(None, inputs)], "the .pte takes only the one that it was exported with"
        )
        facts = {ON_PLACEMENT: (folder / _REMARK).read_text()} if (folder / _REMARK).exists() else {}
        if (folder / _UNVERIFIED).exists():
            facts["edge dialect"] = _WHY_UNVERIFIED
        about = _About(layouts, placement, facts, left_out)
        if self.runner:
            if scalars := {spec.dtype for spec in signature.inputs if not spec.is_tensor} - {"null"}:
                raise InputError(f"The .pte takes an input of type {min(scalars)}. For a runner, export tensors only.")
            method = signature.method
            is_first = signature.method == first_method(path)
            program = self._runner.open(
                path, inputs, outputs, timeout=_UNTIMED, method=method, is_first_method=is_first, data=data
            )
            return _InRunner(program, about, keeps_state=keeps_state)
        from executorch.extension.pybindings import portable_lib

        check_registered(signature.backends)
        if torch.get_num_threads() == 1:
            portable_lib._unsafe_reset_threadpool(1)
        load = functools.partial(_load_in_python, path, method=signature.method, data=data)
        run = load()
        return _PteProgram(run if keeps_state else lambda *inputs: load()(*inputs), about)

    def recipe(self) -> str:
        return print_recipe(self.load)

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        found = decomposition_workarounds(self.load, ops)
        if self.engine_info.dynamic_shapes and any(name.startswith(_GIVE_LISTS) for name in short_names(ops)):
            found.insert(0, ("Skip the check of the edge dialect", print_recipe(self._load_unverified)))
        return found

    def phases(self) -> Sequence[LoweringPhase]:
        edge = LoweringPhase("ExecuTorch's edge passes", PROJECT, Exported, {"upto": "edge"}, "exporter")
        phases = [*export_phases(), edge]
        if self.delegate or self.runner:
            phases.append(LoweringPhase("ExecuTorch's CPU kernels", PROJECT, ExecuTorch))
        label = f"the {self.kernels} delegate" if self.delegate else "ExecuTorch's CPU kernels"
        if self.runner:
            label += " in the runner"
        return [*phases, LoweringPhase(label, PROJECT, type(self), vars(self))]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        code = "executorch.extension.pybindings.portable_lib._unsafe_reset_threadpool(1)"
        if self.runner:
            code = "# In C++: executorch::extension::threadpool::get_threadpool()->_unsafe_reset_threadpool(1);"
        return [] if self.threads == 1 else [dataclasses.replace(ONE_THREAD, code=code)]

    @property
    def _method(self) -> str:
        return self.method or "forward"

    @property
    def _runner(self) -> Runner:
        assert self.runner
        options = {key: getattr(self, key) for key in _TRANSPORT if getattr(self, key) is not None}
        # A local runner inherits this process's variables. Another machine gets those that were given for the backend.
        return Runner(self.runner, self.via, env=given_variables() if self.via else {}, threads=self.threads, **options)

    def _note_placement(self, file: ModelFile, folder: Path, delegated: Sequence[str] = ()) -> None:
        """`delegated` names the operators in vendors' compiled blobs, which the file itself does not show."""
        # With no delegate of its own, the engine is whichever the file has, or else the CPU kernels.
        engine = [self.delegate] if self.delegate else file.delegates or [CPU]
        on_engine, fell_back = Counter[str](), Counter[str]()
        for part in file.parsed.method.partitions:
            names = [part.backend] if part.operators is None else [operator.name for operator in part.operators]
            (on_engine if part.backend in engine else fell_back).update(names)
        if delegated and self.delegate in on_engine:
            on_engine = Counter(delegated)
        (folder / "placement.json").write_text(json.dumps([on_engine, fell_back]))


@dataclass(frozen=True)
class _About:
    layouts: InputLayouts
    placement: object
    facts: Mapping[str, str]
    left_out: Sequence[str]


class _PteProgram:
    def __init__(self, run: Program, about: _About) -> None:
        self._run = run
        self._layouts = about.layouts
        self.facts = lambda: about.facts
        self.placement = lambda: about.placement
        self.not_checked = lambda: [*about.left_out, *about.layouts.not_checked()]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        # The runtime accepts another layout than was exported, and misreads it: pytorch/executorch#21837.
        return [value for value in self._run(*self._layouts.fit(inputs)) if isinstance(value, torch.Tensor)]


class _InRunner(_PteProgram):
    def __init__(self, run: RunnerProgram, about: _About, *, keeps_state: bool) -> None:
        def anew(*inputs: torch.Tensor) -> list[torch.Tensor]:
            run.relaunch()
            return run(*inputs)

        super().__init__(run if keeps_state else anew, about)
        self.starts_anew = run.starts_anew
        self.relaunch = run.relaunch
        self.close = run.close
        self.facts = lambda: {**about.facts, **run.facts()}


def _delegated(lowered: ExecutorchProgramManager) -> list[str]:
    from executorch.exir.lowered_backend_module import get_lowered_backend_modules

    parts = get_lowered_backend_modules(lowered.exported_program().graph_module)
    nodes = (node for part in parts for node in part.original_module.graph.nodes)
    return [node.target.__name__ for node in nodes if hasattr(node.target, "_schema")]


def _load_in_python(pte: Path | bytes, *, method: str = "forward", data: Path | None = None) -> Program:
    from executorch.runtime import Runtime

    # These kernels register with the runtime, so they are imported after it.
    import_module("executorch.kernels.quantized")
    if data:  # noqa: SIM108 (A recipe holds only the branch that is taken.)
        loaded = Runtime.get().load_program(pte, data_path=data)
    else:
        loaded = Runtime.get().load_program(pte)
    # A model that does not load must fail here, and not in a call.
    loaded.load_method(method)
    return lambda *inputs: loaded.load_method(method).execute([_dense(x) for x in inputs])


def _load_method(pte: bytes, name: str) -> Program:
    """A recipe can pass on only keywords whose values are known beforehand."""
    from executorch.runtime import Runtime

    import_module("executorch.kernels.quantized")
    loaded = Runtime.get().load_program(pte)
    loaded.load_method(name)
    return lambda *inputs: loaded.load_method(name).execute([_dense(x) for x in inputs])


def _dense(x: torch.Tensor) -> torch.Tensor:
    """ExecuTorch takes only these two orders. It reads them from the strides, even of a dimension of size 1."""
    channels_last = x.dim_order() == (0, 2, 3, 1)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x.flatten().contiguous().view(x.shape)
