"""ncnn's Vulkan shaders. Left to itself, ncnn takes the CPU without a word when it finds no device."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from workbench.backends.ncnn.cpu import PROJECT, Ncnn
from workbench.backends.protocol import EngineInfo, LoweringPhase, Program, Switch
from workbench.environment import software_vulkan
from workbench.environment.vulkan import Device
from workbench.environment.vulkan_routes import Route, advice, device_facts, routes
from workbench.formats.ncnn.graph import ON_THE_CPU, with_layers_on_the_cpu
from workbench.formats.protocol import ModelFile
from workbench.results.errors import UnavailableError
from workbench.results.words import count

if TYPE_CHECKING:
    from ncnn import Net


@dataclass(frozen=True)
class NcnnVulkan(Ncnn):
    device: str | int | None = None  # as for `vulkan`
    cpu_layers: str | Sequence[str] = ()  # those of a user's file to keep off the GPU, by name

    name: ClassVar = "ncnn-vulkan"
    on_vulkan: ClassVar = True

    @property
    def engine_info(self) -> EngineInfo:
        return dataclasses.replace(super().engine_info, device="vulkan", safe_options=("fp16", "optimized", "device"))

    def describe(self) -> Mapping[str, str]:
        engine = super().describe()["engine"]
        facts = device_facts(self._open_device(), is_asked_for=self.device is not None)
        return {"engine": f"{engine}, on Vulkan", **facts}

    def open(self, folder: Path) -> Program:
        self._open_device()
        return super().open(folder)

    def _make_net(self) -> Net:
        import ncnn

        self._route.take()
        net = ncnn.Net()
        net.opt.use_vulkan_compute = True
        return net

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        return [*super().workarounds(ops), ("Run the model on the CPU", Ncnn(self.fp16, self.optimized).recipe())]

    def node_switches(self, names: Sequence[str]) -> Sequence[Switch]:
        found = list(super().node_switches(names))
        if names:
            title = f"running {count(len(names), 'layer')} on the CPU"
            code = f"Add 31={ON_THE_CPU} to the line of each of these layers in the .param:\n" + "\n".join(names)
            code = "\n".join(f"# {line}" for line in code.splitlines())
            found.append(Switch("optimizer", title, {"cpu_layers": tuple(names)}, code=code))
        return found

    def _load_adopted(self, file: ModelFile, threads: int) -> Net:
        with tempfile.TemporaryDirectory() as folder:
            param = with_layers_on_the_cpu(file, self._cpu_layers, Path(folder)) if self.cpu_layers else file.path
            return self._load_net(param, threads=threads)

    def phases(self) -> Sequence[LoweringPhase]:
        phases = list(Ncnn(fp16=False, optimized=self.optimized).phases())
        where, project = "this Vulkan driver", PROJECT
        if software_vulkan.installed() and not all(device.software for device in self._route.devices):
            # Shaders that are right on a second driver point to the first, though some have paths for one vendor.
            software = {**vars(self), "device": "software"}
            phases.append(LoweringPhase("ncnn's shaders on a software driver", PROJECT, NcnnVulkan, software))
            where = "this GPU"
            project = f"{PROJECT} or the GPU's vendor"
        phases.append(LoweringPhase(f"ncnn's shaders on {where}", project, NcnnVulkan, {**vars(self), "fp16": False}))
        if self.fp16:
            phases.append(LoweringPhase(f"ncnn's fp16 shaders on {where}", project, NcnnVulkan, vars(self)))
        return phases

    @property
    def _cpu_layers(self) -> Sequence[str]:
        return self.cpu_layers if isinstance(self.cpu_layers, list | tuple) else str(self.cpu_layers).split("+")

    @property
    def _route(self) -> Route:
        """The one that this worker took, or else the one that a worker will take."""
        try:
            return _taken[0] if _taken else self._routes()[0]
        except UnavailableError:  # A worker's own variables may lead to a driver that this process cannot see.
            return Route(())

    def _routes(self) -> list[Route]:
        return routes(None if self.device is None else str(self.device))

    def _open_device(self) -> Device:
        """The device that ncnn really takes."""
        import ncnn

        _taken[:] = _taken or self._routes()[:1]
        route = _taken[0]
        route.take()
        if not ncnn.get_gpu_count():
            raise UnavailableError(f"ncnn does not accept {route.devices[0].name}, and would take the CPU. {advice()}")
        name = ncnn.get_gpu_info(ncnn.get_default_gpu_index()).device_name()
        if device := next((device for device in route.devices if device.name == name), None):
            return device
        raise UnavailableError(
            f"ncnn took {name} in place of {route.devices[0].name}. "
            "Set VK_DRIVER_FILES to the manifest of the driver that you want."
        )


_taken: list[Route] = []  # at most one: taking a route changes the process's variables, and so the routes
