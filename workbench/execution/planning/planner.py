"""Makes the plan of one case for each of an investigation's backends."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from workbench.backends.spec import Spec, parse_spec
from workbench.cases.case import Case, Prebuilt, stages_of
from workbench.cases.dynamic import declared_sizes
from workbench.cases.torch_settings import TorchSettings
from workbench.execution.clock import Clock
from workbench.execution.packing.model import PackedModel, Script
from workbench.execution.packing.pickling import libraries_of
from workbench.execution.plan.gathered import KeptTensors, ReportNotes
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.plan.setup import Setup
from workbench.execution.planning import precision
from workbench.execution.planning.adapting import as_the_backend_gets_it
from workbench.execution.planning.exports import export_for
from workbench.execution.planning.file_decoding import with_decoding_steps
from workbench.execution.planning.file_quantizing import with_a_quantized_file
from workbench.execution.planning.kinds import plan_of_a_file, plan_of_a_model, plan_of_a_recording
from workbench.execution.planning.lone_file import plan_of_a_lone_file, with_valid_inputs
from workbench.execution.planning.quantized_file import as_its_own_reference, with_its_ideal_model
from workbench.execution.planning.quantizing import quantizer_for
from workbench.execution.reference.sources import BorrowedReference, Float64Reference, ReferenceSource, reference_for
from workbench.execution.sessions.releases import provide_release
from workbench.execution.sessions.target import Target
from workbench.execution.user_files.calls import check_files, lone_calls
from workbench.execution.user_files.quantized import described_by
from workbench.graph.ir import Tensors
from workbench.results.errors import UnavailableError
from workbench.results.records import REFERENCE
from workbench.results.store import Store
from workbench.worker.launch import scratch_root
from workbench.worker.protocol.blobs import Blobs


class Planner:
    """It holds what the plans share: the weights' files, the packed model and each backend's target.

    Args:
        reference: The backend to judge against, in place of float64 on the CPU.
        script: The case's FILE.py:FUNC and its settings, if running those again would give the same case.
        one_size: The case is one of many that differ in size, as in a sweep. No further sizes are tried, and a dynamic
            export is made so that it serves them all.
    """

    def __init__(
        self,
        case: Case | Prebuilt | None,
        clock: Clock,
        reference: Spec | None,
        script: Script | None,
        one_size: bool = False,
    ) -> None:
        self.given, self.case = case, case
        self.clock = clock
        self.script = script
        self.one_size = one_size
        self.torch_settings = getattr(case, "torch_settings", None) or TorchSettings()
        self._lender = reference
        self.held_out: Sequence[Tensors] = ()  # as `Setup` has it
        self.libraries: list[str] = []
        if isinstance(self.case, Case):
            declared_sizes(self.case)  # This raises at once for a sample that is out of bounds.
            self.libraries = libraries_of(stages_of(self.case.model))
        self.blobs = Blobs(Path(tempfile.mkdtemp(dir=scratch_root())))
        weakref.finalize(self, shutil.rmtree, self.blobs.folder, ignore_errors=True)
        self._packed: dict[tuple[Case, str | None], PackedModel] = {}
        self._targets: dict[str, Target] = {}
        self.reference = reference_for(self.case, self.target(reference) if reference else None)

    def target(self, spec: Spec) -> Target:
        if str(spec) not in self._targets:
            spec = dataclasses.replace(spec, exports=not isinstance(self.given, Prebuilt))
            self._targets[str(spec)] = Target(spec, self.blobs, self.clock, self.libraries, self.torch_settings)
        return self._targets[str(spec)]

    def check(self, spec: Spec) -> None:
        """Raises at once, before any slow work, if the backend cannot run here."""
        target = self.target(spec)
        quantizer_for(spec, target.backend)
        self.reference.check_backend(target)
        if not target.executes:
            if not os.path.exists(target.backend.path):
                target.backend.read(None)
            return
        check_files(target, self.given, is_reference=spec is self._lender)
        self._keep_shipped_files()
        provide_release(target, self.clock.control)
        assert target.facts

    def settle_inputs(self, specs: Sequence[Spec]) -> None:
        """Raises InputError if inputs must be made for a file, and no valid ones can be. It follows `check`."""
        recordings = [spec for spec in specs if not self.target(spec).executes]
        given = self.given
        if isinstance(given, Prebuilt):
            target = self.target([*recordings, *specs][0])
            self.case = with_valid_inputs(given, target)
            if given.decode:
                self.case = with_decoding_steps(self.case, given.decode, target)

    def plan(self, spec: Spec, label: str, store: Store) -> RunPlan:
        target = self.target(spec)
        notes = ReportNotes()
        setup = Setup(label=label, target=target, clock=self.clock, store=store, kept=KeptTensors(store), notes=notes)
        setup = precision.as_documented(dataclasses.replace(setup, held_out=self.held_out))
        if spec.release and not spec.release.is_installed:
            notes.facts["environment"] = f"built for {spec.release}; collect_env describes that of the reference"
        if isinstance(self.case, Case):
            return self._plan_with_a_model(self.case, setup)
        if self.case and not self._lender:
            return self._plan_of_its_own_reference(self.case, setup)
        if self.case and target.executes:
            return plan_of_a_file(self.case, setup, self.reference)
        return plan_of_a_recording(self.case, setup, self.reference)

    def _plan_of_its_own_reference(self, case: Prebuilt, setup: Setup) -> RunPlan:
        """A quantized file may be read into torch as well. That ranks its layers, and is a recording's reference."""
        read = "" if case.decode else described_by(case.file, case)
        ideal = self._pack(read, None) if isinstance(read, Case) else None
        if ideal and not setup.target.executes:
            return plan_of_a_recording(ideal, setup, Float64Reference())
        if not setup.target.executes:
            return plan_of_a_recording(case, setup, self._plain_path_of(case, setup))
        plan = plan_of_a_lone_file(case, setup, one_size=self.one_size or bool(case.decode))
        if ideal:
            plan = with_its_ideal_model(plan, ideal, setup)
        return dataclasses.replace(plan, decoder=case if case.decode else None)

    def _plain_path_of(self, case: Prebuilt, setup: Setup) -> ReferenceSource:
        """The reference of a file's recording: the plainest CPU path that is installed and runs the file, if any."""
        for path in case.file.format.plain_paths(case.file):
            with contextlib.suppress(UnavailableError), self.target(parse_spec(path.spec)) as plain:
                with plain.session() as session:
                    if session.run(lone_calls(case.path, case)[0].job).failure:
                        continue
                setup.notes.facts[REFERENCE] = f"{path.title}, with rounding estimated"
                return BorrowedReference(plain, case)
        return self.reference

    def _plan_with_a_model(self, given: Case, setup: Setup) -> RunPlan:
        setup = with_a_quantized_file(given, setup)
        target = setup.target
        path = setup.target.spec.get("file")
        files = [target.read(path)] if path else []
        case = as_the_backend_gets_it(given, setup)
        file_is_the_model = False
        unread = ""
        # Where we made the quantized file, another backend that is the reference must run that same model.
        if files and (setup.float_file or not self._lender):
            described = described_by(files[0], case)
            if isinstance(described, Case):
                case, file_is_the_model = described, True
            else:
                unread = described
        for number, note in enumerate(case.notes[len(given.notes) :], start=1):
            setup.notes.facts[f"note {number}"] = note

        setup.progress("copying the model")
        if not target.executes:  # A recording's dtype is that of its files, and casts no model.
            return plan_of_a_recording(self._pack(case, None), setup, self.reference)
        packed = self._pack(case, target.spec.get("dtype"), target.gpu)
        setup = precision.as_files_declare(setup, files, packed)
        export = export_for(packed, setup)
        if unread:
            plan = plan_of_a_model(packed, setup, self.reference, export, one_size=True)
            plan = dataclasses.replace(plan, unread_quantization=unread)
            return as_its_own_reference(plan, files[0], setup, one_size=self.one_size)
        plan = plan_of_a_model(packed, setup, self.reference, export, one_size=self.one_size)
        # What the user's export computes in is known only once it has run.
        if (narrower := precision.as_files_declare(setup, plan.files, packed)) is not setup:
            plan = plan_of_a_model(packed, narrower, self.reference, export, one_size=self.one_size)
        return dataclasses.replace(plan, file_is_the_model=file_is_the_model)

    def _pack(self, case: Case, dtype: str | None, gpu: str | None = None) -> PackedModel:
        if (case, dtype) not in self._packed:
            self._packed[case, dtype] = PackedModel(case, self.blobs, self.clock, dtype)
        return self._packed[case, dtype].for_one_backend(self.script, gpu)

    def _keep_shipped_files(self) -> None:
        """One backend's export may write, by any means, where another's file lies."""
        targets = self._targets.values()
        if export := next(filter(None, (target.user_export for target in targets)), None):
            for file in filter(None, (target.spec.get("file") for target in targets)):
                export.kept.keep(file)
