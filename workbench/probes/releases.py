"""Does it still happen on the newest release? Runs the fault there, and bisects the published releases when asked."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from packaging.version import Version

from workbench.backends.release import releases_of, why_no_release
from workbench.execution.plan.forms import from_case_file, on_its_graph
from workbench.execution.reference.sources import Parts
from workbench.execution.sessions.releases import on_release, provide_release
from workbench.judging.replay import Replay, ReplayResult
from workbench.probes.base.experiment import confirm_it_shows, experiment
from workbench.probes.base.fault import Fault, Probe, ProbeResults, Question
from workbench.probes.locating.subgraph import FailingSubgraph, replay_of
from workbench.probes.scripts.saved_case import read_reduced
from workbench.results.errors import InputError, UnavailableError
from workbench.results.investigation import load, select
from workbench.results.records import DIED, Answer, ReleaseHistory, ReleaseVerdict, Reproducer, Verdict
from workbench.results.words import beyond_rounding
from workbench.rules.releases import ReleaseSearch
from workbench.worker.protocol.forms import StageForm

QUESTION = Question("releases", "Does it still happen on the newest release?")
_ANSWERS: dict[Verdict | None, Answer] = {"faulty": "confirmed", "healthy": "ruled out"}


def releases(fault: Fault, *, bisect: bool = False) -> ProbeResults:
    """`bisect` goes on to the release that fixed it, or else to the first that is wrong."""
    if not isinstance(bisect, bool):
        raise InputError(f"bisect={bisect!r} is not True or False.")
    if why := _why_not(fault):
        yield fault.answer(QUESTION, "not tested", why)
        return
    target, check = fault.plan.target, fault.plan.clock.check
    package = target.spec.info.packages[0]
    investigated = Version(Version(target.facts[package]).public)

    # The control comes first, since without it a download would be wasted.
    smallest = _reduced_case(fault)
    reduced = _first_that_fails([replay_of(smallest, fault.replay)] if smallest else [])
    whole = _first_that_fails(_whole_cases(fault))
    if (failing := reduced or whole) is None:
        confirm_it_shows(fault.replay)
        evidence = (
            "The fault shows only with the model's own code, which cannot be carried to another environment. "
            "Pass the case as FILE.py:FUNC."
        )
        yield fault.answer(QUESTION, "undecided", evidence)
        return
    case, control = failing
    name = "reproducer" if reduced else "whole case"

    fault.plan.progress(f"asking the package index for the releases of {package}")
    published = releases_of(target.spec.info, check, every=bisect)
    search = ReleaseSearch(investigated, published, bisect)
    tried = {investigated: ReleaseVerdict(str(investigated), "faulty", _how(control))}
    while True:
        verdicts = {release: result.verdict for release, result in tried.items()}
        release = search.next_release(verdicts)
        if search.newest in tried:  # Each step is saved, so a bisection that is stopped keeps what it has shown.
            in_order = tuple(tried[each] for each in sorted(tried))
            figures = " ".join(f"{result.release}: {result.detail}." for result in in_order)
            answer = _ANSWERS.get(verdicts[search.newest], "undecided")
            yield ReleaseHistory(*fault.place, package, search.summary(verdicts), in_order, bisect and not release)
            yield fault.answer(QUESTION, answer, f"The {name} was run on these releases of {package}. {figures}")
        if release is None:
            return
        # An upgrade is advised only if it also heals the model, which may have a second fault.
        also = whole[0] if reduced and whole and release > investigated else None
        tried[release] = _try(release, case, also)


def _why_not(fault: Fault) -> str:
    target = fault.plan.target
    spec = target.spec
    plugin = target.spec.get("plugin")
    if not fault.shows_in_output:
        return "There is no fault in the output to look for."
    if why := why_no_release(spec.info, {**spec.options, "python": None}):
        return f"No other release can be tried: {why}."
    if plugin and not plugin.endswith(".py"):
        return f"No other release can be tried: {plugin} is built for its own torch. Ask its vendor for a newer one."
    if spec.info.packages[0] not in target.facts:
        return f"The release of {spec.info.packages[0]} that was investigated is not known."
    return ""


def _whole_cases(fault: Fault) -> Iterator[Replay]:
    """The whole case in the forms that another Python can load, which a pickle is not.

    Its operators load anywhere. A fault in how its own code is captured needs its file, and whatever that imports.
    """
    replay, plan = fault.replay, fault.plan
    if replay.parts is Parts.FILE:
        yield replay
        return
    yield replay.with_each_call(lambda call: on_its_graph(call, plan.target))
    if isinstance(replay.call.job.model, StageForm) and (file := plan.model.own_file()):
        yield replay.with_each_call(lambda call: from_case_file(call, file))


def _first_that_fails(cases: Iterable[Replay]) -> tuple[Replay, ReplayResult] | None:
    for case in cases:
        case.plan.progress("running it again on the release that was investigated")
        if (result := case.run()).failed:
            return case, result
    return None


def _reduced_case(fault: Fault) -> FailingSubgraph | None:
    """The one that this process found, or else the one that the investigation saved."""
    subgraph = fault.diagnosis.subgraph
    reduced = fault.diagnosis.reduced
    if subgraph:
        return reduced.smallest.in_place_of(subgraph) if reduced else subgraph
    found = load(fault.plan.store.folder)
    backend, stage = fault.place
    for saved in select(found, Reproducer, backend=backend, stage=stage):
        if saved.graph:
            graph, (*earlier, inputs) = read_reduced(found, saved)
            return FailingSubgraph(graph, inputs, fault.conditions.status, tuple(earlier))
    return None


def _try(release: Version, case: Replay, whole: Replay | None) -> ReleaseVerdict:
    there = _on(release, case)
    try:
        _provide(there)
        facts = there.target.facts
        info = there.target.spec.info
        torch = "" if info.packages[0] == "torch" or info.from_npm else f" (torch {facts['torch']})"
        case.plan.progress(f"running on release {release}")
        result = experiment(case, there).result
    except (UnavailableError, InputError) as error:
        return ReleaseVerdict(str(release), "inconclusive", f"could not run. {str(error).rstrip('.')}")
    detail = _how(result)
    if whole and not result.failed:
        case.plan.progress(f"running the whole case on release {release}")
        try:
            result = _on(release, whole).run()
            detail += f", {'but' if result.failed else 'and'} the whole case is {_how(result)}"
        except UnavailableError as error:
            detail += f", and the whole case could not run. {str(error).rstrip('.')}"
    # A release that dies where the fault is a wrong number, or the other way round, tells nothing of this fault.
    if result.failed and (result.failure in DIED) != case.dies:
        return ReleaseVerdict(str(release), "inconclusive", f"{detail}, which is another fault{torch}")
    return ReleaseVerdict(str(release), "faulty" if result.failed else "healthy", detail + torch)


def _on(release: Version, case: Replay) -> Replay:
    return replace(case, change_backend=lambda target: on_release(target, release))


def _provide(replay: Replay) -> None:
    """The time budget is for running models, so it stands still during a download."""
    clock = replay.plan.clock
    began = time.monotonic()
    try:
        with clock.until(math.inf):
            provide_release(replay.target, clock.control)
    finally:
        clock.deadline += time.monotonic() - began


def _how(result: ReplayResult) -> str:
    if not result.failed:
        return str(result)
    size = f" ({beyond_rounding(result.ratio)})" if math.isfinite(result.ratio) else ""
    return f"{result.failure}{size}"


PROBE = Probe(
    releases,
    QUESTION,
    "Try the newest release",
    "Runs the fault on the engine's newest release. That may be a download of gigabytes.",
    needs_graph=False,
    is_automatic=lambda fault: False,
)
