"""Whose export of the model an engine runs: the workbench's, a file that the user has, or their export function's."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.execution.packing.model import PackedModel
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.setup import Setup
from workbench.execution.planning.shared_program import settled_sizes
from workbench.execution.user_files.calls import FileFitter, digests
from workbench.execution.user_files.sizes import Ports, ports_of, sizes_of
from workbench.formats.protocol import ModelFile
from workbench.graph.sizes import Sizes
from workbench.results.errors import InputError, UnavailableError

_UNTOLD = (
    "Any size below the smallest sample's, or in a dimension in which every sample is at its bound. A .pte does not "
    "say which sizes vary, nor how small they may be: give the case dynamic_shapes."
)


@dataclass(frozen=True)
class DynamicSizes:
    to_try: Sizes = ()  # for further samples
    to_export: Sizes = ()  # that the workbench's own export is to leave dynamic
    ports: Ports = ()  # those of a file that must take the further samples


class OurExport:
    """The engine is given the model itself, and exports it as it usually does."""

    def fitted(self, calls: Sequence[StageCall]) -> tuple[list[StageCall], list[ModelFile]]:
        """The calls as they run, and the user's files that they run."""
        return list(calls), []

    def dynamic_sizes(self, calls: Sequence[StageCall], declared: Sizes) -> DynamicSizes:
        """`declared` are those of the case."""
        return DynamicSizes(to_try=declared, to_export=declared)


class ExportedByUser(OurExport):
    """The files that the user's function makes of the model. It decides by itself which sizes are dynamic."""

    def __init__(self, packed: PackedModel, setup: Setup) -> None:
        self.packed = packed
        self.setup = setup
        self.fitter = FileFitter(packed, setup)

    def fitted(self, calls: Sequence[StageCall]) -> tuple[list[StageCall], list[ModelFile]]:
        return self.fitter.on_the_users_export(calls)

    def dynamic_sizes(self, calls: Sequence[StageCall], declared: Sizes) -> DynamicSizes:
        not_checked = self.setup.notes.not_checked
        ports: Ports = ()
        if len(self.packed.stages) == 1:
            fitted, _ = self.fitted(calls)
            ports = ports_of(fitted[0])
        info = self.setup.target.spec.info
        if not (ports and (info.dynamic_shapes or info.dynamic_files)):
            if declared or any(port and port.is_dynamic for port in ports):
                not_checked.append("Sizes other than those of the samples, which cannot be tried on this file.")
            return DynamicSizes()
        if declared:
            return DynamicSizes(declared, self._to_export(calls, declared, are_settled=True), ports)
        sizes = sizes_of(ports, [call.job.inputs for call in calls])
        if any(port and port.bounded for port in ports):
            not_checked.append(_UNTOLD)
        return DynamicSizes(sizes, self._to_export(calls, sizes, are_settled=False), ports)

    def _to_export(self, calls: Sequence[StageCall], sizes: Sizes, *, are_settled: bool) -> Sizes:
        return ()


class UsersFile(ExportedByUser):
    """A file that is already exported."""

    def __init__(self, packed: PackedModel, setup: Setup, path: Path, *, is_compared_with_ours: bool) -> None:
        super().__init__(packed, setup)
        self.path, self.is_compared_with_ours = path, is_compared_with_ours

    def fitted(self, calls: Sequence[StageCall]) -> tuple[list[StageCall], list[ModelFile]]:
        return self.fitter.on_a_file(self.path, calls)

    def _to_export(self, calls: Sequence[StageCall], sizes: Sizes, *, are_settled: bool) -> Sizes:
        """The fresh export that the file is compared with must be as dynamic as it is."""
        if not self.is_compared_with_ours:
            return ()
        if are_settled:
            return sizes
        with contextlib.suppress(InputError, UnavailableError):
            return settled_sizes(self.packed, self.setup.target, calls, sizes)
        return ()


def export_for(packed: PackedModel, setup: Setup) -> OurExport:
    export = setup.target.user_export
    file = setup.target.spec.get("file")
    if export:
        setup.notes.facts.update({"export": export.name, **digests(setup.target, None)})
    if file:
        return UsersFile(packed, setup, Path(file), is_compared_with_ours=not export)
    return ExportedByUser(packed, setup) if export else OurExport()
