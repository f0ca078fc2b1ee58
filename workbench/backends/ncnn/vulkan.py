"""ncnn's Vulkan shaders. Left to itself, ncnn takes the CPU without a word when it finds no device."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from workbench.backends.ncnn.cpu import PROJECT, Ncnn
from workbench.backends.protocol import EngineInfo, LoweringPhase, Program
from workbench.environment import software_vulkan
from workbench.environment.vulkan import Device
from workbench.environment.vulkan_routes import Route, advice, gpu_advice, routes
from workbench.results.errors import UnavailableError

if TYPE_CHECKING:
    from ncnn import Net


@dataclass(frozen=True)
class NcnnVulkan(Ncnn):
    device: str | int | None = None  # as for `vulkan`

    name: ClassVar = "ncnn-vulkan"
    on_vulkan: ClassVar = True

    @property
    def engine_info(self) -> EngineInfo:
        return dataclasses.replace(super().engine_info, device="vulkan", safe_options=("fp16", "optimized", "device"))

    def describe(self) -> Mapping[str, str]:
        engine = super().describe()["engine"]
        device = self._open_device()
        facts = {
            "engine": f"{engine}, on Vulkan",
            "device": f"{device.name}, a software driver on the CPU" if device.software else device.name,
            **device.facts(),
        }
        if device.software and self.device is None:
            why = "No GPU is in use. A verdict here says nothing of a GPU's driver."
            facts["Software driver"] = f"{why} {gpu_advice()}".strip()
        return facts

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
