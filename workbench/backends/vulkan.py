"""A real Vulkan device, through ONNX Runtime's WebGPU plugin.

The plugin chooses its adapter by itself, once a process, and does not say which. The Vulkan loader does, in its log.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from workbench.backends.exported import installed, rewrites
from workbench.backends.onnxruntime import LEVELS, OnnxRuntime, runtime
from workbench.backends.protocol import EngineInfo, LoweringStep, Switch
from workbench.environment import software_vulkan
from workbench.environment.vulkan import Device
from workbench.environment.vulkan_routes import DRIVER_VARIABLES, Route, advice, gpu_advice, routes
from workbench.results.errors import UnavailableError

PROVIDER = "WebGpuExecutionProvider"
# Despite its name, this is also what lets the plugin start in a container whose GPU is missing from sysfs.
_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_SMALLEST_MODEL = '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Relu(x) }'

_IMPORTS = """\
{steering}import onnxruntime
import onnxruntime_ep_webgpu
"""
_OWN_FILES = """\
mesa = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache") + "/{folder}"
if os.path.isdir(mesa):  # {what}; without it, the system's is used
    import ctypes

    ctypes.CDLL(mesa + "/lib/libvulkan.so.1")
"""
_OWN_DRIVER = """\
    if "VK_ICD_FILENAMES" not in os.environ:
        os.environ.setdefault("VK_DRIVER_FILES", mesa + "/lavapipe.json")
"""
_SESSION = """\
    if all(device.ep_name != "{provider}" for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "{provider}"]
    settings = {settings!r}
{pinning}    options = onnxruntime.SessionOptions()
{level}    options.add_provider_for_devices(devices[:1], settings)
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options, enable_fallback=False)
"""
_PIN = """\
    ops = {ops!r}  # the exporter notes on each node which operator it came from
    on_cpu = [node.name for node in onnx_model.graph.node if any(op in str(node.metadata_props) for op in ops)]
    assert on_cpu, "the exporter decomposed these operators"
    settings["forceCpuNodeNames"] = "\\n".join(on_cpu)
"""


class Vulkan(OnnxRuntime):
    """`device` is "gpu", "software", a number from `workbench env`, or part of a name. The default prefers a GPU."""

    def __init__(
        self,
        device: str | int | None = None,
        provider_options: Mapping[str, Any] | None = None,
        optimization: str = "all",
    ) -> None:
        super().__init__(PROVIDER, provider_options, optimization)
        self.wanted = None if device is None else str(device)  # an attribute named `device` would mean eager torch

    @property
    def engine_info(self) -> EngineInfo:
        info = super().engine_info
        packages = (*info.packages, "onnxruntime-ep-webgpu")
        return dataclasses.replace(info, packages=packages, device="vulkan", safe_options=("device", "optimization"))

    def describe(self) -> Mapping[str, str]:
        installed("onnxscript", "vulkan")
        plugin = installed("onnxruntime-ep-webgpu", "vulkan")
        adapter = self._adapter()
        device = adapter.device
        facts = {
            "engine": f"ONNX Runtime {runtime().__version__}, WebGPU plugin {plugin}, on Vulkan",
            "device": f"{device.name}, a software driver on the CPU" if device.software else device.name,
            **device.facts(),
        }
        if device.software and self.wanted is None:
            why = f"The plugin refused the GPU ({adapter.refusal})." if adapter.refusal else "No GPU is in use."
            facts["Software driver"] = f"{why} A verdict here says nothing of a GPU's driver. {gpu_advice()}".strip()
        return facts

    def session(self, path: Path, options: Any) -> tuple[Any, str]:
        return _session(path, options, self._settings(self._adapter().route)), PROVIDER

    def import_lines(self) -> str:
        route = self._route()
        lines = [f'os.environ["{_ALLOW_SOFTWARE}"] = "1"\n']
        lines += [f'os.environ.setdefault("{name}", "{value}")\n' for name, value in route.variables.items()]
        if route.own_loader:
            what = "Mesa's lavapipe from conda-forge" if route.own_driver else "a Vulkan loader from conda-forge"
            lines += [
                _OWN_FILES.format(folder=software_vulkan.FOLDER_IN_CACHE, what=what),
                _OWN_DRIVER * route.own_driver,
            ]
        return _IMPORTS.format(steering="".join(lines))

    def session_lines(self, on_cpu: Sequence[str] = ()) -> str:
        level = (
            f"    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{LEVELS[self.optimization]}\n"
        )
        return _SESSION.format(
            provider=PROVIDER,
            settings=self._settings(self._route()),
            pinning=_PIN.format(ops=list(on_cpu)) if on_cpu else "",
            level="" if self.optimization == "all" else level,
        )

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        found = []
        plain = Vulkan(self.wanted, self.provider_options, "none")
        pinned = f"Run {', '.join(op.split('.')[1] for op in ops)} on the CPU, with forceCpuNodeNames"
        if ops:
            found.append((pinned, self.recipe(session=self.session_lines(ops))))
        found += [(title, self.recipe(lines)) for title, lines in rewrites(ops)]
        if self.optimization != "none":
            found.append(("Turn off graph optimizations", plain.recipe()))
            if ops:  # a fused node has a new name, which the plugin does not find in the list
                found.append((f"{pinned} and no fusion", plain.recipe(session=plain.session_lines(ops))))
        return found

    def steps(self) -> Sequence[LoweringStep]:
        options = {"device": self.wanted, "provider_options": self.provider_options, "optimization": self.optimization}
        steps, project = list(OnnxRuntime().steps()), "microsoft/onnxruntime"
        if software_vulkan.installed() and not all(device.software for device in self._route().devices):
            # Shaders that are right on a second driver point to the first, though some have paths for one vendor.
            steps.append(
                LoweringStep(
                    "the WebGPU plugin on a software driver", project, Vulkan, {**options, "device": "software"}
                )
            )
            return [
                *steps,
                LoweringStep("the WebGPU plugin on this GPU", f"{project} or the GPU's vendor", Vulkan, options),
            ]
        return [*steps, LoweringStep("the WebGPU plugin on this Vulkan driver", project, Vulkan, options)]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        given = dict(self.provider_options or {})
        if given.get("storageBufferCacheMode") == "disabled":
            return []
        options = {"provider_options": {**given, "storageBufferCacheMode": "disabled"}}
        code = 'options.add_provider_for_devices(devices, {"storageBufferCacheMode": "disabled"})'
        return [Switch("memory", "turning off the reuse of device buffers", options, code=code)]

    def _settings(self, route: Route) -> dict[str, str]:
        settings = {name: str(value) for name, value in (self.provider_options or {}).items()}
        if route.variables and route.devices[0].type == "integrated GPU":
            settings.setdefault("powerPreference", "low-power")
        return {**settings, "dawnBackendType": "Vulkan"}

    def _route(self) -> Route:
        """The route that a worker tries first, found without starting a device."""
        try:
            return _started[0].route if _started else routes(self.wanted)[0]
        except UnavailableError:  # a worker's own variables may lead to a driver that this process cannot see
            return Route(())

    def _adapter(self) -> _Adapter:
        if _started:
            return _started[0]
        if sys.platform == "darwin":
            raise UnavailableError("On macOS the WebGPU plugin runs on Metal, never on Vulkan. Use the backend mps.")
        installed("onnxruntime-ep-webgpu", "vulkan")
        refusal = ""
        for route in routes(self.wanted):
            try:
                _started.append(_start(route, self._settings(route), refusal))
                return _started[0]
            except _Refused as error:
                refusal = refusal or f"{'; '.join(device.name for device in route.devices)}: {error}"
        raise UnavailableError(f"ONNX Runtime's WebGPU plugin refuses {refusal}. {advice()}")


@dataclass(frozen=True)
class _Adapter:
    device: Device
    route: Route
    refusal: str  # why a better route was not taken
    session: Any  # while one lives, the plugin keeps this device for all


class _Refused(Exception):
    pass


_started: list[_Adapter] = []  # at most one: the plugin's device belongs to the process


def _start(route: Route, settings: dict[str, str], refusal: str) -> _Adapter:
    os.environ.update({**route.variables, _ALLOW_SOFTWARE: "1"})
    ours = software_vulkan.installed()
    ort, model = runtime(), import_module("onnx.parser").parse_model(_SMALLEST_MODEL).SerializeToString()
    session, failure = None, ""
    with _loader_log() as log:
        if ours and route.own_driver:
            os.environ.update(dict.fromkeys(DRIVER_VARIABLES, str(ours.manifest)))
        if ours and route.own_loader:
            ctypes.CDLL(str(ours.loader))  # the plugin asks for it by name, and so gets this copy
        ort.register_execution_provider_library("webgpu", import_module("onnxruntime_ep_webgpu").get_library_path())
        try:
            session = _session(model, ort.SessionOptions(), settings)
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            failure = str(error).strip().rpartition(" was false. ")[2]
    if session is None:
        ort.unregister_execution_provider_library("webgpu")  # or it would remember the drivers that it saw
        reason = re.search(r"^Warning: (.+)\n - While initializing adapter|^ERROR.*?: +(.+: .+)", log[0], re.MULTILINE)
        raise _Refused((reason[1] or reason[2] if reason else failure).rstrip("."))

    named = re.findall(r'Using "(.+)" with driver', log[0])
    if not named and (len(route.devices) > 1 or route.variables):
        raise UnavailableError(
            "This Vulkan loader does not say which device it opened. Name one driver in VK_DRIVER_FILES."
        )
    device = next((device for device in route.devices if not named or device.name == named[-1]), None)
    if device is None:
        raise UnavailableError(
            f"The plugin took {named[-1]} in place of {route.devices[0].name}. "
            "Set VK_DRIVER_FILES to the manifest of the driver that you want."
        )
    if device.software and not refusal:
        refusal = "; ".join(other.name for other in route.devices if not other.software)
    return _Adapter(device, route, refusal, session)


def _session(model: Path | bytes, options: Any, settings: dict[str, str]) -> Any:
    ort = runtime()
    options.add_provider_for_devices(
        [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER][:1], settings
    )
    return ort.InferenceSession(model, options, enable_fallback=False)


@contextlib.contextmanager
def _loader_log() -> Iterator[list[str]]:
    """Yields a list that afterwards holds what the loader and the plugin wrote to stderr."""
    log: list[str] = []
    asked, stderr = os.environ.get("VK_LOADER_DEBUG"), os.dup(2)
    os.environ["VK_LOADER_DEBUG"] = "error,layer"
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            del os.environ["VK_LOADER_DEBUG"]
            os.environ.update({"VK_LOADER_DEBUG": asked} if asked else {})
            file.seek(0)
            log.append(file.read().decode(errors="replace"))
