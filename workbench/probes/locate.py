"""Names the guilty operators, and proves each both ways: it fails alone, and the model heals when it is pinned."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from workbench.backends.protocol import Watchable
from workbench.graph import cut
from workbench.graph.ir import Site
from workbench.graph.source import source_line
from workbench.judging.operator_check import Judgement
from workbench.probes.fault import Fault, Piece, Suspect
from workbench.probes.pin import Pins, name_sites
from workbench.probes.taps import Reading, read_taps
from workbench.probes.tools import isolation as alone
from workbench.probes.tools.bisection import bisect
from workbench.probes.tools.question import Question, table
from workbench.results.errors import UnavailableError
from workbench.results.records import Answer, Culprit, Record
from workbench.results.words import count

QUESTION = Question("locate", "Is an operator wrong, given the inputs that it really got?")
_MOST_ROUNDS = 3  # of looking for a further fault behind those found
_MOST_LISTED = 12
_PROOFS_OF_EACH_OPERATOR = {True: 6, False: 2}  # by whether the engine is eager; elsewhere each costs a build


def locate(fault: Fault) -> Iterator[Record]:
    """Sets `fault.culprits` as soon as there are suspects, so that running out of time loses only the proof."""
    yield from _Search(fault).run()


class _Search:
    def __init__(self, fault: Fault) -> None:
        self.fault, self.prepared = fault, fault.prepared
        self.suspects: dict[Site, Suspect] = {}
        self.pieces: dict[Site, Piece | None] = {}
        self.engine_ops: dict[str, str | None] = {}
        self.pins = Pins(fault)
        self.healed = False
        self.pin_problem = ""
        self.steps: list[dict[str, Any]] = []

    def run(self) -> Iterator[Record]:
        fault = self.fault
        reading = fault.reading
        if reading is None or (not reading.suspects and (fault.poison is not None or fault.through)):
            reading = fault.reading = self._tap()
            yield table(self.prepared, fault.stage, "layers", reading.layers)
        if fault.status == "ok" and not reading.suspects:
            yield QUESTION.answer(self.prepared, fault.stage, *nothing_found(reading))
            return

        for _ in range(_MOST_ROUNDS):
            known = len(self.suspects)
            self._take(reading)
            if len(self.suspects) == known and not reading.suspects:
                self._look_without_taps()
            if len(self.suspects) == known:
                break
            self._publish()
            yield QUESTION.answer(self.prepared, fault.stage, "undecided", f"Suspected: {name_sites(self.suspects)}.")
            self._run_alone()
            self._publish()
            if fault.status == "ok" or self._pin() or self.pin_problem:
                break
            reading = self._tap(pinned=set(self.suspects))
        self._acquit()
        self._publish()
        yield from self._report()

    def _tap(self, **options: Any) -> Reading:
        try:
            return read_taps(self.fault, follow=not options, **options)
        except UnavailableError:  # marking every output breaks some builds
            return Reading()

    def _take(self, reading: Reading) -> None:
        for site, suspect in reading.suspects.items():
            self.suspects.setdefault(site, suspect)
        if reading.died_in:
            self._suspect(reading.died_in, f"The {self.fault.status} came while it was running")

    def _suspect(self, site: Site, how: str) -> None:
        self.suspects.setdefault(site, Suspect(site, None, Judgement(self.fault.status), how))

    def _look_without_taps(self) -> None:
        fault, known = self.fault, len(self.suspects)
        eager = fault.target.can(Watchable)
        if eager and not fault.dies:
            self._take(self._tap(deferred=True, pinned=set(self.suspects)))
        if len(self.suspects) > known:
            return
        order = [node.site for node in cut.observable(fault.subject.graph)]
        start = max((order.index(site) + 1 for site in self.suspects if site in order), default=0)
        with contextlib.suppress(UnavailableError):
            if node := bisect(fault, self.steps, start):
                self._suspect(node.site, "The graph is right up to the operator before it, and wrong with it")
        if len(self.suspects) == known == 0 and eager:
            for site in self.pins.search(order):
                self._suspect(site, "It is in the smallest set of operators whose pinning heals the model")

    def _run_alone(self) -> None:
        fault = self.fault
        tried = Counter(site.op for site in self.pieces)
        for site, suspect in list(self.suspects.items()):
            if (
                site in self.pieces
                or tried[site.op] >= _PROOFS_OF_EACH_OPERATOR[fault.target.can(Watchable)]
                or len(tried) > 6
            ):
                continue
            tried[site.op] += 1
            piece = alone.fails_alone(fault, suspect)
            if piece is None and not any(self.pieces.values()) and len(self.pieces) < 2:
                piece = alone.fails_with_neighbours(fault, site, 4 if suspect.seen else 64)
                if piece is None and fault.target.can(Watchable):
                    piece = alone.fails_with_its_reader(fault, site)
            self.pieces[site] = piece
            if piece and site.op not in self.engine_ops:
                self.engine_ops[site.op] = alone.engine_operators(fault, piece)
            partners = self._partners(site)
            for other in partners if len(partners) <= 2 and not suspect.seen else ():
                if piece and alone.fails_with_a_stand_in(fault, piece, other):
                    continue
                self._suspect(other, f"It is right alone, and so is {site}, but together they are wrong")
                self.pieces.setdefault(other, piece)

    def _partners(self, site: Site) -> list[Site]:
        piece = self.pieces.get(site)
        visible = {node.site for node in cut.observable(self.fault.subject.graph) if not node.is_view}
        return [node.site for node in piece.graph.nodes if node.site != site and node.site in visible] if piece else []

    def _pin(self) -> bool:
        sites = set(self.suspects)
        try:
            self.healed = self.pins.heal(sites)
            if not self.healed:  # an operator that fails now and then is not caught at every call
                kinds = {site.op for site in sites}
                sites |= {
                    node.site
                    for subject in (self.fault.subject, *self.fault.before)
                    for node in subject.graph.nodes
                    if node.site.op in kinds
                }
                self.healed = self.fault.rate < 1 and self.pins.heal(sites)
        except UnavailableError as error:
            self.pin_problem = str(error)
        if self.healed:
            self.fault.healing = frozenset(sites)
        return self.healed

    def _acquit(self) -> None:
        """An operator can look wrong for what another did to memory. If the model heals without it, it is innocent."""
        failing = {site.op for site, piece in self.pieces.items() if piece}
        for op in reversed(list(dict.fromkeys(site.op for site in self.suspects))[:8]):
            rest = frozenset(site for site in self.fault.healing if site.op != op)
            if op not in failing and rest and self.pins.heal(rest):
                self.fault.healing = rest
                self.suspects = {site: suspect for site, suspect in self.suspects.items() if site.op != op}

    def _publish(self) -> None:
        fault = self.fault
        failing = {site.op for site, piece in self.pieces.items() if piece}
        ranked = sorted(self.suspects.values(), key=lambda suspect: suspect.site.op not in failing)
        # Of an operator that is known to fail alone, the calls that were not tried are left to the layer table.
        listed = [s for s in ranked if s.site in self.pieces or s.site.op not in failing]
        fault.suspects = ranked
        fault.culprits = tuple(map(self._culprit, listed[:_MOST_LISTED]))
        fault.piece = next(filter(None, (self.pieces.get(suspect.site) for suspect in ranked)), None)

    def _culprit(self, suspect: Suspect) -> Culprit:
        site, piece = suspect.site, self.pieces.get(suspect.site)
        graph = suspect.seen.graph if suspect.seen else self.fault.subject.graph
        node = alone.node_at(graph, site)
        sentences = [suspect.how + (f": {suspect.judgement.pattern}" if suspect.judgement.pattern else "")]
        if site in self.pieces:
            partners = self._partners(site)
            company = f"with {name_sites(partners)}" if partners else "alone"
            sentences.append(f"It fails {company}, away from the model" if piece else "It does not fail alone")
        if self.pins.rows:
            others = len(self.fault.healing or self.suspects) - 1
            what = f"it and {count(others, 'other call')} are" if others else "it is"
            sentences.append(f"The model {'heals' if self.healed else 'is still wrong'} when {what} pinned to the CPU")
        elif self.pin_problem:
            sentences.append("The engine does not take the model with it pinned")
        return Culprit(
            site.op,
            site.module,
            self.engine_ops.get(site.op),
            proven=self.healed and piece is not None,
            source=source_line(node) if node else "",
            inputs=tuple(str(graph.layouts[name]) for name in node.inputs) if node else (),
            evidence=". ".join(sentences) + ".",
        )

    def _report(self) -> Iterator[Record]:
        fault = self.fault
        if self.steps:
            yield table(self.prepared, fault.stage, "bisection", self.steps)
        if self.pins.rows:
            yield table(self.prepared, fault.stage, "pins", self.pins.rows)
        if not fault.culprits:
            yield QUESTION.answer(
                self.prepared, fault.stage, "undecided", "Neither taps nor bisection led to an operator."
            )
        elif any(culprit.proven for culprit in fault.culprits):
            pinned = "nothing else" if fault.healing == self.suspects.keys() else name_sites(fault.healing)
            evidence = f"{name_sites(self.suspects)}. With {pinned} pinned to the CPU, the model is right."
            yield QUESTION.answer(self.prepared, fault.stage, "confirmed", evidence)
        else:
            evidence = f"Suspected, but not proven both ways: {name_sites(self.suspects)}."
            yield QUESTION.answer(self.prepared, fault.stage, "undecided", evidence)


def nothing_found(reading: Reading) -> tuple[Answer, str]:
    if not reading.layers:
        return "not tested", "The engine does not build the model with its operators tapped."
    if reading.unjudged:
        return "undecided", f"There is no float64 reference for {', '.join(sorted(reading.unjudged))}."
    return (
        "ruled out",
        f"All {count(len(reading.layers), 'operator')} are within rounding in {count(reading.runs, 'tapped run')}.",
    )
