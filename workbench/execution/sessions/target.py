"""A backend as probes see it: something that starts fresh processes and runs jobs in them."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from workbench.backends.executorch.remote.variables import as_set_here
from workbench.backends.files import format_for, formats_of
from workbench.backends.protocol import GIVEN_VARIABLES, Hosted
from workbench.backends.recipes.any_backend import recipe_for
from workbench.backends.recipes.through_export import ThroughExport
from workbench.backends.recorded import Recorded
from workbench.backends.spec import Spec
from workbench.cases.torch_settings import TorchSettings
from workbench.environment.host import require_posix
from workbench.environment.vulkan import is_software_driver
from workbench.execution.cache import cached, content_key
from workbench.execution.clock import Clock
from workbench.execution.packing.operators import calls_only_known_operators
from workbench.execution.sessions.early_builds import EarlyBuilds
from workbench.execution.sessions.job import History, Job, not_a_finding
from workbench.execution.sessions.session import Session
from workbench.execution.user_files.user_export import UserExport
from workbench.formats.choices import Choices
from workbench.formats.protocol import ModelFile
from workbench.formats.registry import read_file
from workbench.graph.ir import Graph, Tensors
from workbench.graph.serialization import graph_to_json
from workbench.numerics.layout import Layout
from workbench.results.control import Control
from workbench.results.errors import Crashed, UnavailableError
from workbench.worker.aftermath import Aftermath
from workbench.worker.engine import EngineCommands, EngineSettings
from workbench.worker.plugin import ask_for_it_before_torch
from workbench.worker.process import RaisedInWorker, WorkerProcess
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import FileForm, GraphForm, Operators, StageForm
from workbench.worker.protocol.messages import Command, command
from workbench.worker.serve import Server

PLUGIN_CODE = "plugin SHA-256"  # the fact by which a sweep knows that a plugin, or what it imports, has changed
_START_SECONDS = 600.0  # a vendor's plugin can take minutes to import and to reach its device
_TORCH_ALONE = ("torch",)  # a family that no engine belongs to, so that its launcher imports none
# Their own instructions import torch first, and torch then loads them through an entry point.
_AFTER_TORCH = ("torch_npu", "torch_musa", "torch_mlu")


class Target:
    def __init__(
        self,
        spec: Spec,
        blobs: Blobs,
        clock: Clock,
        libraries: Sequence[str] = (),
        torch_settings: TorchSettings | None = None,
    ) -> None:
        self.spec = spec
        self.blobs = blobs
        self.clock = clock
        self.libraries = libraries
        self.torch_settings = torch_settings or TorchSettings()
        self.kind, self.options = spec.backend()
        self.backend = self.kind(**self.options)
        self.family: Sequence[str] = spec.slow_imports
        self.no_telemetry: Mapping[str, str] = {}  # Variables for other engines, with which it then shares a launcher.
        self.extra_env: dict[str, str] = {}
        self.history = History(plugin_first=_plugin_likely_first(spec))
        self.operators = Operators()
        self.is_stand_in = False  # for the SPEC's own backend
        self.choices = Choices.of(spec.options, is_alone=not spec.exports)
        export = spec.get("export")
        self.user_export = UserExport(export, formats_of(self.backend)[0], blobs, self.choices) if export else None
        self._without_user_export: Target | None = None
        self.on_close: list[Callable[[], None]] = []  # These end processes that were started to judge this backend.
        self._facts: dict[str, str] | None = None
        self._files: set[ModelFile] = set()
        self._builder: WorkerProcess | None = None  # kept, since an exporter's first use is by far its slowest
        self._parked: Session | None = None  # one that can be relaunched
        self._early_builds = EarlyBuilds()

    def __enter__(self) -> Target:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def executes(self) -> bool:
        """False for a recording, which starts no process."""
        return not isinstance(self.backend, Recorded)

    @property
    def runs_users_file(self) -> bool:
        """Whether the engine gets the user's file, or what their export gives, in place of the model."""
        return bool(self.spec.get("file") or self.user_export)

    def can(self, ability: type) -> bool:
        return isinstance(self.backend, ability)

    def read(self, path: str | Path) -> ModelFile:
        """Raises InputError unless it is a file that this backend runs. It stays parsed while the target lasts."""
        file = read_file(Path(path), format_for(self.backend, self.spec.name, path), self.choices)
        self._files.add(file)
        return file

    @property
    def gpu(self) -> str | None:
        """The CUDA device that it runs on, if ours would go by the same name."""
        device = self.spec.info.device or ""
        is_here = not self.spec.get("via") and "CUDA_VISIBLE_DEVICES" not in self.spec.env
        return device if device.startswith("cuda") and is_here and not os.environ.get("WORKBENCH_CPU_ONLY") else None

    def switched(self, options: Mapping[str, object], env: Mapping[str, str]) -> Target:
        """The same backend with other settings."""
        other = Target(self.spec.changed(options, env), self.blobs, self.clock, self.libraries, self.torch_settings)
        other.history = self.history
        other.extra_env = self.extra_env
        other.operators = self.operators
        other.user_export = self.user_export
        return other

    def replaced(self, kind: type, options: Mapping[str, object]) -> Target:
        """Another backend in the same environment."""
        other = self.with_late_env({})
        other.kind = kind
        other.options = dict(options)
        other.backend = kind(**options)
        other._facts = None
        other.is_stand_in, other.user_export = True, None
        return other

    def without_user_export(self) -> Target:
        """The same backend, with the workbench's export in place of the user's. It is closed with this one."""
        if self._without_user_export is None:
            self._without_user_export = self.with_late_env({})
            self._without_user_export.user_export = None
        return self._without_user_export

    def with_late_env(self, variables: Mapping[str, str]) -> Target:
        """With variables that are read only after torch has been imported, which spares importing it again."""
        other = copy.copy(self)
        other._builder = other._parked = other._without_user_export = None
        other._early_builds = EarlyBuilds()
        other.extra_env = {**self.extra_env, **variables}
        return other

    @property
    def facts(self) -> dict[str, str]:
        """Raises UnavailableError if the backend cannot run here."""
        if self._facts is None:
            try:
                self._facts = self._describe()
            except UnavailableError as error:
                self._facts = self._describe_in_the_other_order(error)
            self.history.in_software |= "emulator" in self._facts or is_software_driver(self._facts)
        return self._facts

    def _describe(self) -> dict[str, str]:
        with self.start() as worker, not_a_finding(f"{self.spec.name} does not start"):
            facts = worker.ask(command(EngineCommands.describe, self.spec.needs_exporter), timeout=_START_SECONDS)
            if self.spec.get("plugin") or not self.kind.__module__.startswith("workbench."):
                facts[PLUGIN_CODE] = worker.ask(command(Server.plugin_code, self.spec.get("plugin") or ""))
            return facts

    def _describe_in_the_other_order(self, error: UnavailableError) -> dict[str, str]:
        """Some plugins work only before torch is imported and some only after, and nothing but a trial tells which."""
        if not self.spec.get("plugin") or self.history.succeeded:
            raise error
        self.history.plugin_first = not self.history.plugin_first
        try:
            return self._describe()
        except UnavailableError:
            self.history.plugin_first = not self.history.plugin_first
            raise error from None

    def graph_job(self, graph: Graph, inputs: Tensors, cpu_seconds: float = 0.0) -> Job:
        form = GraphForm(graph_to_json(graph, self.blobs.put))
        key = content_key(form.graph, [Layout.of(tensor) for tensor in inputs])
        # A graph's module works on copies of the inputs that it changes.
        kept = tuple(range(len(inputs))) if self.history.overwrites else ()
        aftermath = Aftermath(kept_inputs=kept, on_device=bool(kept) and self.spec.info.runs_module)
        dtypes = tuple(graph.layouts[name].dtype for name in graph.outputs) if self.history.retypes else ()
        lasting = calls_only_known_operators(graph)
        return Job(key, form, inputs, cpu_seconds, lasting, len(graph.nodes), aftermath, dtypes)

    def run_script(self, path: Path, env: Mapping[str, str]) -> tuple[int, int]:
        """A reproducer's exit statuses, on the engine and with --cpu. The first run's errors go to a .log beside it.

        It runs in the backend's Python environment, with no plugin, and with `env` in place of the SPEC's variables.
        """
        on_engine = command(Server.run_script, [str(path)], str(path.with_suffix(".log")), self._may_fork(path))
        on_cpu = command(Server.run_script, [str(path), "--cpu"], os.devnull, in_a_fork=True)

        def status(run: Command[int], family: Sequence[str]) -> int:
            with WorkerProcess(
                self.clock.check,
                python=self.spec.get("python"),
                forkable=self.spec.release is not None,
                family=family,
                late_env=env,
                no_telemetry=self.spec.info.no_telemetry,
            ) as worker:
                return worker.ask(run)

        with self.user_export.kept.restoring() if self.user_export else nullcontext():  # The script calls that export.
            return status(on_engine, _TORCH_ALONE), status(on_cpu, self.family)

    def _may_fork(self, script: Path) -> bool:
        """Whether a process that has imported only torch is as good as the new interpreter that a maintainer starts."""
        sets_up_first = self.spec.env or self.extra_env or self.history.plugin_first
        is_ours = self.kind.__module__.startswith("workbench.")
        return is_ours and not sets_up_first and "import torch" in script.read_text(encoding="utf-8").splitlines()

    def reach_host(self) -> Mapping[str, str]:
        """The variables by which a worker reaches the backend's host. Raises UnavailableError if that is lost."""
        return self.backend.host(self.clock.control, self.clock.check) if self.can(Hosted) else {}

    def start(self) -> WorkerProcess:
        require_posix()
        spec = self.spec
        env, late_env = (as_set_here(each) if spec.get("via") else dict(each) for each in (spec.env, self.extra_env))
        late_env[GIVEN_VARIABLES] = " ".join({**env, **late_env})  # for a backend that passes them on
        late_env |= self.reach_host()
        if self.history.plugin_first:
            late_env |= ask_for_it_before_torch(spec.get("plugin"), self._import_path())
        worker = WorkerProcess(
            self.clock.check,
            python=spec.get("python"),
            forkable=spec.release is not None,
            fresh=self.history.plugin_first,
            env=env,
            late_env=late_env,
            family=self.family,
            libraries=self.libraries,
            no_telemetry={**self.no_telemetry, **spec.info.no_telemetry},
            safe_to_preload=spec.info.safe_to_preload,
        )
        kind = self.kind
        engine = EngineSettings(
            kind.__module__, kind.__qualname__, self.options, spec.get("plugin"), spec.get("threads")
        )
        # A pickle would crash another Python.
        operators = (
            dataclasses.replace(self.operators, copies=None, code=None) if spec.get("python") else self.operators
        )
        start = command(
            Server.start, str(self.blobs.folder), self._import_path(), operators, self.torch_settings, engine
        )
        try:
            with not_a_finding(f"The worker for {spec.name} does not start", "It needs torch 2.10 or later."):
                worker.ask(start, timeout=_START_SECONDS)
        except BaseException:
            worker.close()
            raise
        return worker

    def _import_path(self) -> list[str]:
        """Another Python environment must not see our packages, but it needs the file of a third party's backend."""
        module = self.kind.__module__
        if not self.spec.get("python"):
            return sys.path
        if module.startswith("workbench."):
            return []
        return [str(Path(sys.modules[module].__file__ or "").parents[module.count(".")])]

    def built(self, job: Job) -> Path:
        """The folder of the engine's files for this job, from the cache if they are there."""
        self._early_builds.wait_for(job.key, self.clock.check)

        settings = getattr(self.backend, "build_settings", self.options)
        # A third party's backend, a plugin or the user's own export can change without any version doing so.
        lasting = job.lasting and self.kind.__module__.startswith("workbench.") and not self.spec.get("plugin")
        if export := self.user_export:
            settings, lasting = export.key, False
        versions = {key: value for key, value in self.facts.items() if key not in ("device", "MALLOC_PERTURB_")}
        content = self._fingerprint(job) if lasting else None
        # The key of a job that serves several samples names those too, and the export does not depend on them.
        name = None if content and job.example else job.key
        environment = self.spec.get("python"), dict(self.spec.env), versions, self.torch_settings
        key = content_key(name, content, self.kind, settings, environment)
        return cached(key, functools.partial(self._build, job), None if content else self.blobs.folder)

    def build_early(self, job: Job) -> None:
        """Starts `built` in the background, in an exporter of its own."""

        def build(control: Control) -> None:
            control.root = self.clock.control.root  # That keeps the host of a `Hosted` backend.
            other = self.with_late_env({})
            other.clock = Clock(control)
            other.on_close = []
            with other:
                other.built(job)

        self._early_builds.start(job.key, build)

    def _build(self, job: Job, folder: Path) -> None:
        if isinstance(job.model, FileForm):
            format_for(self.backend, self.spec.name, job.model.path)
            self.backend.adopt(Path(job.model.path), folder)
            return
        if export := self.user_export:
            self.backend.adopt(export.part(job, self._exporter, self.spec.get("python")).path, folder)
        else:
            advice = "Change that part of the model, or run it on an eager backend such as cpu."
            if self.spec.name != "cpu" and isinstance(job.model, StageForm):
                advice += " If its shapes depend on its inputs' values, wrap it in Case(..., freeze=True)."
            with not_a_finding(f"The model does not export for {self.spec.name}", advice):
                self._exporter().ask(command(EngineCommands.build, job.model, job.built_on, str(folder)))
        self.history.operators_built += job.size

    def exported(self, job: Job, names: Sequence[str]) -> ModelFile:
        """What the user's own export makes of a whole stage, whose inputs have these names."""
        assert self.user_export
        return self.user_export.whole(job, names, self._exporter, self.spec.get("python"))

    def recipe(self) -> str:
        """Raises UnavailableError if the user's own export cannot be printed."""
        return self._through_export().recipe() if self.user_export else recipe_for(self.kind, self.options)

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        """For a backend that is `Scripted`."""
        return (self._through_export() if self.user_export else self.backend).workarounds(ops)

    def _through_export(self) -> ThroughExport:
        assert self.user_export
        return ThroughExport(self.backend, self.user_export.source(self._exporter))

    def _fingerprint(self, job: Job) -> str | None:
        """A name for all that an exporter will get from this job's model, or None if that cannot be told."""
        if not isinstance(job.model, StageForm):
            return job.key
        known = self.history.fingerprints
        if job.key not in known:
            try:
                known[job.key] = self._exporter().ask(command(EngineCommands.fingerprint, job.model, job.built_on))
            except (RaisedInWorker, Crashed):
                known[job.key] = None
        return known[job.key]

    def _exporter(self) -> WorkerProcess:
        if self._builder is None or not self._builder.usable:
            self._builder = self.start()
        return self._builder

    @contextmanager
    def session(self) -> Iterator[Session]:
        """A fresh process of the engine."""
        session, self._parked = self._parked, None
        if session is None:
            session = Session(self, self.start())
        else:
            session.relaunch()
        try:
            yield session
        finally:
            if session.relaunchable and session.worker.usable and self._parked is None:
                self._parked = session
            else:
                session.worker.close()

    def close(self) -> None:
        self._early_builds.end()
        for close in self.on_close:
            close()
        if self._without_user_export:
            self._without_user_export.close()
        for worker in (self._builder, self._parked and self._parked.worker):
            if worker:
                worker.close()
        self._builder = self._parked = None

    def timeout(self, job: Job, first_call: bool) -> float:
        """The seconds after which a call counts as a hang."""
        compiling = getattr(self.backend, "first_call_seconds", 0.0) if first_call else 0.0
        return compiling + (self.spec.get("timeout") or self.history.timeout(job))


def _plugin_likely_first(spec: Spec) -> bool:
    """A file is tried after torch wherever workers can then be forked, which spares each of them importing torch."""
    plugin = spec.get("plugin")
    if not plugin or plugin in _AFTER_TORCH or spec.name == "cpu":
        return False
    return not plugin.endswith(".py") or bool(spec.options.get("python"))
