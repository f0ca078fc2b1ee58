"""`wb.sweep`: where does the fault show?"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from workbench.api.progress import watched
from workbench.api.recent import remember
from workbench.backends.release import LATEST, without_latest
from workbench.cases.load import Source
from workbench.investigation.request import new_folder
from workbench.report.sweeps.files import write_sweep_reports
from workbench.results import sweep as saved
from workbench.results.errors import InputError
from workbench.results.sweep import Sweep
from workbench.sweeps.conduct import conduct_sweep
from workbench.sweeps.executor import dispatcher
from workbench.sweeps.request import SweepRequest, checked_params

PathLike = str | os.PathLike[str]


def sweep(
    case: Source,
    *,
    backend: str = "cpu",
    params: Mapping[str, Sequence[object]],
    settings: Mapping[str, object] | None = None,
    inputs: PathLike | Sequence[PathLike] = (),
    reference: str | None = None,
    against: Source | None = None,
    runs: int | None = None,
    max_points: int | None = None,
    exhaustive: bool = False,
    include: Sweep | PathLike | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    executor: object = None,
    progress: bool = True,
    **backend_options: object,
) -> Sweep:
    """Vary a case's settings or a backend's options, and state the simplest rule for where it fails.

    Each point is saved as it ends. After an interrupt, the same call with the same `out` goes on from there.

    Args:
        case: CASE text, or a function that takes keywords and returns a Case or (module, inputs).
        params: The values of each parameter: a keyword of the case if it has one, else an option of the backend.
            "sample" picks one of the case's samples.
        settings: Keywords of the case that stay fixed.
        inputs: Files to use in place of the case's own inputs.
        against: FILE.py:FUNC or a function that builds the model's plain twin, from the settings that it takes.
        runs: At each point; 3 by default. A fault that comes and goes needs more.
        max_points: The most points to try; 200 by default.
        exhaustive: Try every point, and do not search.
        include: An earlier sweep, whose points are tried first, so that `compare` can pair them.
        out: The folder. One that holds this same sweep is resumed.
        executor: A concurrent.futures executor, a Dask client, or the address of a Dask scheduler.
    """
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("inputs takes the paths of files. For tensors, make them in the case's function.")
    if isinstance(backend, str):  # A new release must not come between two points of one sweep.
        if backend_options.get("release") == LATEST:
            backend += f",release={backend_options.pop('release')}"
        backend = without_latest(backend)
        reference = reference and without_latest(reference)
    request = SweepRequest(
        os.fspath(case) if isinstance(case, os.PathLike) else case,
        backend,
        checked_params(params),
        backend_options,
        dict(settings or {}),
        tuple(map(os.fspath, paths)),
        reference,
        3 if runs is None else runs,
        max_points,
        exhaustive,
        _points_of(include, params),
        seed,
        os.fspath(against) if isinstance(against, os.PathLike) else against,
    )
    folder = new_folder(f"sweep-{request.name}") if out is None else Path(out).expanduser()
    remember(folder)
    with dispatcher(executor) as runner, watched(progress) as control:
        try:
            return conduct_sweep(request, folder, control, runner, write_sweep_reports)
        except KeyboardInterrupt:
            print(f"Interrupted. The finished points are in {folder}; pass it as out to resume.", file=sys.stderr)
            raise


def _points_of(earlier: Sweep | PathLike | None, params: Mapping[str, object]) -> tuple[dict[str, object], ...]:
    if earlier is None:
        return ()
    earlier = earlier if isinstance(earlier, Sweep) else saved.load(earlier)
    if (names := saved.request_of(earlier).params.keys()) != params.keys():
        raise InputError(f"The sweep to include varies {', '.join(names)}. Vary the same, or leave include out.")
    return tuple(point.values for point in saved.points_of(earlier))
