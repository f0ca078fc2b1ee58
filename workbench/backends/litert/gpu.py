"""LiteRT's GPU accelerator, which runs WebGPU shaders on Vulkan.

It chooses its adapter by itself, and leaves to the CPU what it does not support. It tells of both only in its log.
"""

from __future__ import annotations

import dataclasses
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench.backends.converted import ArrayProgram, Placement, on_tensors
from workbench.backends.litert.runtime import RUNTIME, LiteRt
from workbench.backends.logs import captured_stderr
from workbench.backends.protocol import EngineInfo, LoweringPhase, Program, Switch, check_switch
from workbench.backends.recipes.rewrites import rewrite_workarounds, split_workarounds
from workbench.environment import software_vulkan
from workbench.environment.vulkan import Device
from workbench.environment.vulkan_routes import Route, advice, device_facts, routes
from workbench.formats.protocol import ModelFile
from workbench.formats.registry import copy_file
from workbench.formats.tflite.graph import TfliteGraph
from workbench.formats.tflite.reading import DEFAULT_SIGNATURE, in_natural_order
from workbench.results.errors import InputError, UnavailableError
from workbench.results.words import count

if TYPE_CHECKING:
    from ai_edge_litert.compiled_model import CompiledModel

_EXCLUDED = "LITERT_GPU_DEBUG_EXCLUDE_NODES"
_IN_HOST_MEMORY = 1  # LiteRT's number for that kind of buffer
_IN_FP32 = "options = Options(accelerators, gpu_options=GpuOptions(enforce_f32=True))  # for CompiledModel"


@dataclass(frozen=True)
class LiteRtGpu(LiteRt):
    """`device=gpu` is the accelerator, on a GPU if there is one. Other values choose a device as for `vulkan`."""

    device: str | int = "gpu"
    fp16: bool = True

    def __post_init__(self) -> None:
        check_switch("fp16", self.fp16)
        if self.kernels != LiteRt.kernels:
            raise InputError(f"kernels={self.kernels} chooses among the CPU's kernels. Leave it out, or device.")

    @property
    def engine_info(self) -> EngineInfo:
        return dataclasses.replace(
            super().engine_info,
            device="vulkan",
            computes_in="float16" if self.fp16 else None,
            narrowed_by="the accelerator's default enforce_f32=False",
            safe_options=("device", "fp16"),
        )

    def describe(self) -> Mapping[str, str]:
        engine = self._engine("GPU accelerator (WebGPU on Vulkan)")
        return {"engine": engine, **device_facts(self._open_device(), is_asked_for=self._wanted is not None)}

    def _load_content(self, tflite: bytes) -> Program:
        compiled = self._compile(tflite)
        run = _by_signature(compiled)
        return on_tensors(run)

    def open_file(self, tflite: bytes) -> ArrayProgram:
        compiled = self._compile(tflite)
        return lambda *arrays: _run(compiled, 0, arrays)

    def _compile(self, tflite: bytes) -> CompiledModel:
        from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

        self._route.take()
        accelerators = HardwareAccelerator.GPU | HardwareAccelerator.CPU
        options = Options(accelerators, gpu_options=GpuOptions(enforce_f32=not self.fp16))
        return CompiledModel.from_buffer(tflite, options=options)

    def _open(self, file: ModelFile) -> tuple[ArrayProgram, Callable[[], Placement]]:
        device = self._open_device()
        with captured_stderr() as log:
            compiled = self._compile(file.path.read_bytes())
        if _adapter_in(log[0]) != device.name:
            raise UnavailableError(f"LiteRT did not take {device.name} for this model, as it had before.")
        run = _by_signature(compiled) if file.parsed.model.signatureDefs else lambda *arrays: _run(compiled, 0, arrays)
        # is_fully_accelerated is no help: it counts the CPU's XNNPACK as an accelerator too.
        takes_all = "Initializing WebGPU" in log[0] and "will run on the CPU" not in log[0]
        if takes_all and not os.environ.get(_EXCLUDED):
            return run, lambda: (file.parsed.operator_counts(), Counter())
        return run, lambda: self._placement(file)

    def _placement(self, file: ModelFile) -> Placement:
        """With every value as an output, LiteRT asks for a buffer on the GPU for each that only the GPU touches.

        A node that touches none of those is taken to have fallen back.
        """
        with tempfile.TemporaryDirectory() as folder:
            graph = copy_file(file, Path(folder, file.path.name), link=True).graph
            if not isinstance(graph, TfliteGraph):
                return Counter(), file.parsed.operator_counts()
            made = [name for node in graph.nodes for name in node.outputs]
            compiled = self._compile(graph.with_every_value().read_bytes())
        needs = {name: compiled.get_input_buffer_requirements(index) for index, name in enumerate(graph.inputs)}
        needs |= {name: compiled.get_output_buffer_requirements(index) for index, name in enumerate(made)}
        on_gpu = {name for name, need in needs.items() if _IN_HOST_MEMORY not in need["supported_types"]}
        taken = Counter(node.op for node in graph.nodes if not on_gpu.isdisjoint((*node.inputs, *node.outputs)))
        return taken, Counter(node.op for node in graph.nodes) - taken

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        found = list(rewrite_workarounds(self, ops))
        if self.fp16:
            found.append(("Compute in fp32 on the GPU", dataclasses.replace(self, fp16=False).recipe()))
        return [*found, *split_workarounds(self, ops), ("Run the model on the CPU", LiteRt().recipe())]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        return [Switch("precision", "setting enforce_f32", {"fp16": False}, code=_IN_FP32)] if self.fp16 else []

    def node_switches(self, names: Sequence[str]) -> Sequence[Switch]:
        found = list(self.switches({}))
        if names:
            numbers = ",".join(name.removeprefix("#") for name in names)
            title = f"running {count(len(names), 'node')} on the CPU, with a variable that only Linux builds read"
            found.append(Switch("optimizer", title, env={_EXCLUDED: numbers}))
        code = "model = CompiledModel.from_file(path, hardware_accel=HardwareAccelerator.CPU)"
        return [*found, Switch("optimizer", "running the file on the CPU", {"device": "cpu", "fp16": None}, code=code)]

    def phases(self) -> Sequence[LoweringPhase]:
        phases = list(LiteRt().phases())
        where, project = "this Vulkan driver", RUNTIME
        if software_vulkan.installed() and not all(device.software for device in self._route.devices):
            # Shaders that are right on a second driver point to the first, though some have paths for one vendor.
            software = {**vars(self), "device": "software"}
            phases.append(LoweringPhase("LiteRT's GPU accelerator on a software driver", RUNTIME, LiteRtGpu, software))
            where, project = "this GPU", f"{RUNTIME} or the GPU's vendor"
        return [*phases, LoweringPhase(f"LiteRT's GPU accelerator on {where}", project, LiteRtGpu, vars(self))]

    @property
    def _wanted(self) -> str | None:
        return None if str(self.device).lower() == "gpu" else str(self.device)

    @property
    def _route(self) -> Route:
        """The one that this worker took, or else the one that a worker will take."""
        try:
            return _opened[0][0] if _opened else routes(self._wanted)[0]
        except UnavailableError:  # A worker's own variables may lead to a driver that this process cannot see.
            return Route(())

    def _open_device(self) -> Device:
        """The device that LiteRT really takes, for a model of one node."""
        if _opened:
            return _opened[0][1]
        if sys.platform == "darwin":
            raise UnavailableError("On macOS LiteRT's accelerator runs on Metal, never on Vulkan. Use device=cpu.")
        route = routes(self._wanted)[0]
        try:
            with captured_stderr() as log:
                self._compile(_smallest_model())
        except RuntimeError:
            raise UnavailableError(f"LiteRT's GPU accelerator refuses {route.devices[0].name}. {advice()}") from None
        name = _adapter_in(log[0])
        device = next((device for device in route.devices if device.name == name), None)
        if device is None:
            raise UnavailableError(
                f"LiteRT took {name or 'no Vulkan device'} in place of {route.devices[0].name}. "
                "Set VK_DRIVER_FILES to the manifest of the driver that you want."
            )
        _opened.append((route, device))
        return device


_opened: list[tuple[Route, Device]] = []  # at most one: taking a route changes the process's variables


def _adapter_in(log: str) -> str:
    selected = re.search(r"Selected adapter: (.+), arch=.*, backend=Vulkan", log)
    return selected[1] if selected else ""


def _smallest_model() -> bytes:
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools.flatbuffer_utils import convert_object_to_bytearray

    tensors = [schema.TensorT([1, 4], name=name) for name in "xy"]
    graph = schema.SubGraphT(tensors, [0], [1], [schema.OperatorT(0, [0], [1])])
    code = schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.ABS)
    return bytes(convert_object_to_bytearray(schema.ModelT(3, [code], [graph], buffers=[schema.BufferT()])))


def _by_signature(compiled: CompiledModel) -> ArrayProgram:
    signatures = compiled.get_signature_list()
    key = DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in signatures else min(signatures)
    inputs, outputs = signatures[key]["inputs"], signatures[key]["outputs"]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        given = dict(zip(in_natural_order(inputs), arrays, strict=True))
        results = _run(compiled, compiled.get_signature_index(key), [given[name] for name in inputs])
        return [results[outputs.index(name)] for name in in_natural_order(outputs)]

    return run


def _run(compiled: CompiledModel, signature: int, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    for index, (buffer, x) in enumerate(zip(compiled.create_input_buffers(signature), arrays, strict=True)):
        if tuple(buffer.get_tensor_details()["shape"]) != x.shape:
            compiled.resize_input_tensor(index, x.shape, signature)
    inputs, outputs = compiled.create_input_buffers(signature), compiled.create_output_buffers(signature)
    for buffer, x in zip(inputs, arrays, strict=True):
        buffer.write(x.astype(buffer.get_tensor_details()["dtype"]))
    compiled.run_by_index(signature, inputs, outputs)
    results = []
    for buffer in outputs:
        details = buffer.get_tensor_details()
        results.append(
            buffer.read(int(np.prod(details["shape"])), np.dtype(details["dtype"])).reshape(details["shape"])
        )
    return results
