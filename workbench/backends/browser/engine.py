"""The backend `browser`: onnxruntime-web on WebGPU or WebAssembly, through torch's ONNX exporter."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import nn

from workbench.backends.browser.channel import ADDRESS, Channel, short_text
from workbench.backends.browser.chromium import find_chromium, has_chromium
from workbench.backends.browser.facts import browser_facts
from workbench.backends.browser.program import PageProgram
from workbench.backends.browser.release import PACKAGE, PINNED, public_address
from workbench.backends.onnxruntime.runtime import COMPLEX_AS_PAIRS, LEVELS, SMALLEST_MODEL, OnnxRuntime
from workbench.backends.protocol import EngineInfo, LoweringPhase, PageResult, PageSource, Program, Switch, Tensors
from workbench.backends.pytorch.exported import installed_version
from workbench.environment.vulkan import is_software_driver
from workbench.formats.onnx.format import ONNX
from workbench.formats.registry import file_in
from workbench.results.control import Control
from workbench.results.errors import InputError, UnavailableError
from workbench.results.issue_forms import FORMS
from workbench.results.words import count

_PROJECT = "microsoft/onnxruntime"
_PHONE = "WORKBENCH_BROWSER_PHONE"  # the variable that gives a worker what adb has told of the phone
_IN_SOFTWARE = "its WebGPU shaders on a software adapter"
_CHOICES = {
    "provider": ("webgpu", "wasm"),
    "open": ("chromium", "link"),
    "via": ("adb",),
    "device": ("gpu", "software"),
    "optimization": tuple(LEVELS),
}
_SCOPE = "This clears or blames onnxruntime-web with this browser and its driver, and not ExecuTorch's shaders."


class Browser:
    """`plant` is a script that runs before the engine, to plant a fault. The device then counts as simulated."""

    build_imports: ClassVar = OnnxRuntime.build_imports
    build_settings: ClassVar = ()  # no option changes the exported file
    file_formats: ClassVar = OnnxRuntime.file_formats
    quantizers: ClassVar = OnnxRuntime.quantizers
    first_call_seconds: ClassVar = 120.0  # A browser compiles each shader as it first runs it.

    def __init__(
        self,
        provider: str = "webgpu",
        open: str | None = None,
        via: str | None = None,
        serial: str | None = None,
        port: int | None = None,
        device: str | None = None,
        optimization: str = "all",
        provider_options: Mapping[str, object] | None = None,
        release: str = PINNED,
        plant: str | None = None,
    ) -> None:
        chosen = {"provider": provider, "open": open, "via": via, "device": device, "optimization": optimization}
        for option, value in chosen.items():
            if value is not None and value not in _CHOICES[option]:
                raise InputError(f"{option}={value} is unknown to browser. Use {' or '.join(_CHOICES[option])}.")
        if via and open == "chromium":
            raise InputError("via=adb opens the link in the phone's own browser. Leave open=chromium out.")
        if serial and not via:
            raise InputError("serial= chooses a phone, and so needs via=adb.")
        if port is not None and (type(port) is not int or not 0 < port < 65536):
            raise InputError(f"port={port!r} must be a number from 1 to 65535.")
        if provider == "wasm" and (device or provider_options):
            raise InputError("device= and provider_options= are for WebGPU. Leave them out with provider=wasm.")
        if provider_options is not None and not isinstance(provider_options, Mapping):
            raise InputError("provider_options must be a dict, such as provider_options={'preferredLayout': 'NCHW'}.")
        if plant and not os.path.isfile(plant):
            raise InputError(f"plant={plant} is not a file. Pass the path of a script.")
        self.provider, self.device, self.optimization = provider, device, optimization
        self.provider_options = dict(provider_options or {})
        self.release, self.plant = release, plant
        self.route = {"open": open, "via": via, "serial": serial, "port": port}

    @property
    def engine_info(self) -> EngineInfo:
        return EngineInfo(
            FORMS["onnxruntime-web"],
            packages=(PACKAGE, "onnx", "onnxscript"),
            from_npm=True,
            dtype_changes=COMPLEX_AS_PAIRS,
            refusals=r"Non-zero status code|OrtRun\(\)\. ERROR_CODE: [16],",  # 2 is about the inputs that we passed
            no_telemetry=OnnxRuntime().engine_info.no_telemetry,  # for the phases that it runs
            safe_options=("provider", "device", "optimization"),
            safe_to_preload=("onnxscript",),
            not_checked=(f"Other engines on this device. {_SCOPE}",) if self._is_on_webgpu else (),
            dynamic_shapes=True,
        )

    def awaits_download(self) -> str:
        from workbench.backends.browser.download import is_downloaded

        return "" if is_downloaded(self.release) else f"{PACKAGE} from npm (35 MB)"

    def host(self, control: Control, check: Callable[[], None]) -> Mapping[str, str]:
        if not find_spec("tornado"):
            raise UnavailableError("This backend needs a web server. Install it: pip install tornado")
        from workbench.backends.browser.download import provide
        from workbench.backends.browser.host import Host, Route

        given = self.route
        by_link = given["open"] == "link" or bool(given["via"])
        route = Route(by_link, bool(given["via"]), str(given["serial"] or ""), int(given["port"] or 0))
        if not by_link:
            find_chromium()  # Without one, the download would be wasted.
        folder = provide(self.release, control)
        host = control.keep(route, lambda: Host(route, control.root, needs_gpu=self._is_on_webgpu))
        host.relay.runtimes[self.release] = folder
        host.reach(check)
        return {ADDRESS: host.relay.address, _PHONE: json.dumps(host.phone_facts)}

    def describe(self) -> Mapping[str, str]:
        if not find_spec("onnx"):
            raise UnavailableError("This backend needs ONNX. Install it: pip install onnx")
        import onnx.parser

        if self._is_on_webgpu:  # The engine chooses its adapter for its first model.
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(onnx.parser.parse_model(SMALLEST_MODEL), file_in(Path(folder), ONNX))
                self.open(Path(folder))
        self._channel.send({"do": "describe"})
        told = {key: short_text(value) for key, value in self._channel.reply().items() if value}
        phone = json.loads(os.environ[_PHONE])
        facts = {**phone, **browser_facts(told, software_is_asked_for=self.device == "software")}
        if self.device == "gpu" and is_software_driver(facts):
            raise UnavailableError(f"device=gpu was asked for, but there is only {facts['device']}. Try open=link.")
        if self.plant:
            facts |= {"simulated": "yes", "Planted in the page": Path(self.plant).name}
        kernels = "WebAssembly"
        if self._is_on_webgpu:
            kernels, facts["Scope"] = "WebGPU", _SCOPE
        return {"engine": f"{PACKAGE} {told.get('version')}, {kernels}", PACKAGE: self.release, **facts}

    def check_exporter(self) -> None:
        installed_version("onnxscript", "browser")

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        OnnxRuntime().build(model, inputs, folder)

    def adopt(self, path: Path, folder: Path) -> None:
        OnnxRuntime().adopt(path, folder)

    def open(self, folder: Path) -> Program:
        return PageProgram(self._channel, file_in(folder, ONNX), self._session_options)

    def page_source(self) -> PageSource:
        planted = Path(self.plant).read_text(encoding="utf-8") if self.plant else ""
        return PageSource(public_address(self.release), self._session_options, planted)

    def open_page(
        self, html: str, fragment: str, variables: Mapping[str, str], check: Callable[[], None]
    ) -> PageResult:
        with contextlib.closing(Channel(variables[ADDRESS], check)) as channel:
            address = public_address(self.release)
            page = {"html": html, "hash": fragment, "address": address, "runtime": self._runtime}
            channel.send({"do": "reproducer", **page})
            reply = channel.reply()
        return PageResult(short_text(reply.get("outcome")), short_text(reply.get("text")))

    def cpu_switch(self) -> Switch:
        plain = {"provider": "wasm", "device": None, "provider_options": None, "optimization": "none"}
        return self._switch("optimizer", "running it on the CPU kernels, with no optimizations", **plain)

    def node_switches(self, names: Sequence[str]) -> Sequence[Switch]:
        plain = []
        if self.optimization != "none":
            plain.append(self._switch("optimizer", "turning off graph optimizations", optimization="none"))
        if not names or not self._is_on_webgpu:
            return plain
        title = f"running {count(len(names), 'node')} on the CPU, with forceCpuNodeNames"
        pinned = {**self.provider_options, "forceCpuNodeNames": list(names)}
        found = [self._switch("optimizer", title, provider_options=pinned), *plain]
        if plain:  # A fused node has a new name, which the engine does not find in the list.
            unfused = {"provider_options": pinned, "optimization": "none"}
            found.append(self._switch("optimizer", f"{title} and no fusion", **unfused))
        return found

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        if not self._is_on_webgpu or "storageBufferCacheMode" in self.provider_options:
            return []
        # With "disabled", 1.31.1 destroys buffers that it has yet to submit.
        options = {**self.provider_options, "storageBufferCacheMode": "lazyRelease"}
        return [self._switch("memory", "turning off the reuse of device buffers", provider_options=options)]

    def phases(self) -> Sequence[LoweringPhase]:
        """Those of the exporter are run here in Python. The later ones are run in a browser."""
        phases = [phase for phase in OnnxRuntime().phases() if phase.party == "exporter"]

        def add(label: str, project: str, **changes: object) -> None:
            phases.append(LoweringPhase(label, project, Browser, {**self._options, "plant": None, **changes}))

        plain = self.cpu_switch().options
        add(f"{PACKAGE}'s CPU kernels", _PROJECT, **plain)
        if self.optimization != "none":
            add("ONNX Runtime's graph optimizations", _PROJECT, **{**plain, "optimization": self.optimization})
        # Shaders that are right on a second driver point to the first, though some have paths for one vendor.
        if self._is_on_webgpu and self.device == "software":
            add(_IN_SOFTWARE, _PROJECT)
        elif self._is_on_webgpu:
            if has_chromium():
                add(_IN_SOFTWARE, _PROJECT, **{**dict.fromkeys(self.route), "device": "software"})
            add("WebGPU in this browser", f"{_PROJECT} or the makers of the browser or the GPU")
        if self.plant:
            phases.append(
                LoweringPhase("the script that was planted in the page", "", Browser, self._options, "plugin")
            )
        return phases

    @functools.cached_property
    def _channel(self) -> Channel:
        """This worker's process of the engine, which all of its programs share."""
        channel = Channel(os.environ[ADDRESS])
        settings = {"needsGpu": self._is_on_webgpu, "software": self.device == "software"}
        channel.send({"do": "start", "runtime": self._runtime, "plant": self.page_source().planted, **settings})
        channel.reply()
        return channel

    @property
    def _is_on_webgpu(self) -> bool:
        return self.provider == "webgpu"

    @property
    def _runtime(self) -> str:
        return f"runtime/{self.release}"

    @property
    def _options(self) -> dict[str, Any]:
        names = ("provider", "device", "optimization", "provider_options", "release", "plant")
        return {**self.route, **{name: getattr(self, name) for name in names}}

    @property
    def _session_options(self) -> dict[str, object]:
        """As `InferenceSession.create` takes them."""
        provider = {**self.provider_options, "name": self.provider} if self.provider_options else self.provider
        options: dict[str, object] = {"executionProviders": [provider]}
        if self.optimization != "all":
            options["graphOptimizationLevel"] = self.optimization.replace("none", "disabled")
        return options

    def _switch(self, about: Literal["memory", "optimizer"], title: str, **changes: object) -> Switch:
        options = json.dumps(Browser(**{**self._options, **changes})._session_options)
        code = f"const session = await ort.InferenceSession.create(model, {options});"
        return Switch(about, title, changes, code=code, language="js")
