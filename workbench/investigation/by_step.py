"""For a model that keeps state: the error at each step, and for a language model the tokens that each side picks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from workbench.cases.decoding import Decoding, Spell, as_numbers
from workbench.cases.file_decoding import CacheLoop
from workbench.execution.plan.call import StageCall
from workbench.execution.plan.run_plan import RunPlan
from workbench.numerics.floor import NEAR
from workbench.probes.base.fault import Question
from workbench.results.records import FAILED, Answer, Record, Run, Table
from workbench.results.words import TOKENS_QUESTION, count

TOKENS = Question("sequence", TOKENS_QUESTION)
Row = dict[str, object]


def by_step(plan: RunPlan, stage: str, runs: Sequence[Run]) -> Iterator[Record]:
    """`runs` are the stage's, after any ruling. Each step is told by its worst run of the first output."""
    calls = plan.of_stage(stage)
    if len(calls) < 2 or not (calls[-1].step or plan.decoder):
        return
    first = [run for run in runs if run.output == runs[0].output or not run.hash]
    worst = {run.sample: run for run in sorted(first, key=_badness)}
    failed = {run.sample: run.status for run in runs if run.status in FAILED}
    rows: list[Row] = [
        {
            "step": call.sample,
            "status": failed.get(call.sample, run.status),
            "error": run.error,
            "floor": call.floors[0].relative,
            "floor_ratio": run.floor_ratio,
        }
        for call in calls
        if call.floors and (run := worst.get(call.sample))
    ]
    spell = _spelling(plan)
    if spell and all(calls[step].floors for step in worst):
        picks = [_Pick(plan, calls[step], worst[step]) for step in sorted(worst)]
        rows = [row | pick.cells(spell) for row, pick in zip(rows, picks, strict=True)]
        yield TOKENS.answered(plan.label, stage, *_texts(spell, picks))
    yield Table("by-step", plan.label, stage, tuple(rows))


def _spelling(plan: RunPlan) -> Spell | None:
    """None unless the first output is a language model's logits."""
    if plan.decoder is None:
        case = plan.model.case
        return case.spell if isinstance(case, Decoding) else None
    floors = plan.calls[0].floors
    if CacheLoop.of(plan.decoder.file).logits != 0 or not floors or floors[0].expected.dim() != 3:
        return None
    return plan.decoder.spell or as_numbers


class _Pick:
    """The likeliest next token, by the reference and by the backend."""

    def __init__(self, plan: RunPlan, call: StageCall, run: Run) -> None:
        assert call.floors
        floor = call.floors[0]
        output = plan.kept.get(run.hash) if run.hash else None
        logits = floor.expected[0, -1]
        self.step = call.sample
        self.expected = int(logits.argmax())
        self.token = None
        self.margin = self.rounding = math.nan
        if output is not None and output.shape == floor.expected.shape:
            self.token = int(output[0, -1].argmax())
            self.margin = float(logits[self.expected] - logits[self.token])
            self.rounding = math.sqrt(2) * NEAR * floor.noise  # Each of the two logits may be off.
        self.differs = self.token not in (None, self.expected)

    def cells(self, spell: Spell) -> Row:
        own = "" if self.token is None else spell([self.token])
        return {"reference_picks": spell([self.expected]), "backend_picks": own, "differs": self.differs}


def _texts(spell: Spell, picks: Sequence[_Pick]) -> tuple[Answer, str]:
    reference = spell([pick.expected for pick in picks])
    own = spell([pick.token for pick in picks if pick.token is not None])
    both = f"The reference writes {reference!r}. Fed the reference's tokens, the backend picks {own!r}."
    differing = [pick for pick in picks if pick.differs]
    if not differing and all(pick.token is not None for pick in picks):
        return "ruled out", f"No, both pick the same {count(len(picks), 'token')}: {reference!r}."
    if not differing:
        return "undecided", f"Some steps gave no logits to pick from. {both}"
    first = differing[0]
    theirs = spell([first.token or 0])
    ours = spell([first.expected])
    tie = "a near tie, which rounding can tip" if first.margin <= first.rounding else "more than rounding explains"
    return "confirmed", (
        f"Yes, at {len(differing)} of {count(len(picks), 'step')}, first at step {first.step}: {theirs!r} in place of "
        f"{ours!r}, whose logits are {first.margin:.2g} apart in the reference. That is {tie}. {both}"
    )


def _badness(run: Run) -> tuple[bool, float]:
    return run.status in FAILED, 0.0 if math.isnan(run.floor_ratio) else run.floor_ratio
