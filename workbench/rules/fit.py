"""Finds the simplest rule that fits every point, and the rivals that fit them too.

Simplest means fewest bits. The search is a beam search, so it can miss a long rule; it never returns one that
does not fit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from workbench.rules.rule import JOIN_BITS, Columns, Condition, Rule, Term
from workbench.rules.vocabulary import Vocabulary, extent

# These limits are judgement, not theory: they keep a rule readable and the search quick.
MAX_TERMS = 3  # joined by "or"
MAX_TERM_LENGTH = 4  # conditions joined by "and"
MAX_BITS = 64.0  # A longer rule is too complicated to help anyone.
CLOSE_BITS = 4  # A rule within this much of the best is at least 1/16 as likely, and is worth varying too.
RIVAL_BITS = 14.0  # A rule that is this much longer than the best is too unlikely to test against it.
MAX_RULES = 12  # that one fit keeps
MAX_RIVALS = 250
BEAM = 48  # partial terms that each step of the search keeps


def evidence(rule: Rule, failed: np.ndarray) -> float:
    """Bits by which a rule that fits explains the results better than a coin with the same rate of failure.

    If failures are random, the chance that any rule ever reaches b bits is about 2 ** -b at most, however the
    points are chosen.
    """
    counts = (int(failed.sum()), int((~failed).sum()))
    return sum(count * math.log2(len(failed) / count) for count in counts if count) - rule.bits


class Fit:
    """The rules that fit some points, of which at least one failed and one passed."""

    def __init__(self, vocabulary: Vocabulary, columns: Columns, failed: np.ndarray, hints: Sequence[Rule] = ()):
        self.vocabulary = vocabulary
        self.columns = columns
        self.failed = failed
        self.conditions = sorted(vocabulary.conditions(columns, failed), key=lambda condition: condition.bits)
        self.masks = np.array([condition.holds(columns) for condition in self.conditions])
        self.bits = np.array([condition.bits + JOIN_BITS for condition in self.conditions])
        rules = sorted(self._search(hints), key=lambda rule: rule.bits)[:MAX_RULES]
        self.rules = sorted(dict.fromkeys(map(self._simplified, rules)), key=lambda rule: rule.bits)
        self.best = self.rules[0] if self.rules else None

    def rivals(self) -> dict[Rule, float]:
        """Rules that fit as well, each with its odds against the best. The best is among them."""
        assert self.best is not None
        least = self.best.bits
        close = [rule for rule in self.rules[:4] if rule.bits <= least + CLOSE_BITS]
        found = [*self.rules, *(swap for rule in close for swap in self._swaps(rule)), *self._extensions(self.best)]
        found = sorted((rule for rule in found if rule.bits <= least + RIVAL_BITS), key=lambda rule: rule.bits)
        odds = {rule: 2 ** min(0, least - rule.bits) for rule in found[:MAX_RIVALS]}
        # A round bound such as 64 must still be measured, so its neighbours stay strong rivals despite their length.
        return odds | {rule: max(2 ** min(0, least - rule.bits), 0.25) for rule in self._slides(self.best)}

    def _search(self, hints: Sequence[Rule]) -> list[Rule]:
        found = [rule for rule in hints if np.array_equal(rule.holds(self.columns), self.failed)]
        limit = min([MAX_BITS, *(rule.bits + CLOSE_BITS for rule in found)])
        distinct = np.sort(np.unique(np.packbits(self.masks, axis=1), axis=0, return_index=True)[1])

        # A term may hold at no passing point. Gather terms for all failures, then for those that are left over.
        terms = {term: self._holds(term) for rule in hints[:MAX_RULES] for term in rule.terms}
        terms = {term: mask for term, mask in terms.items() if not mask[~self.failed].any()}
        left = self.failed
        for _ in range(MAX_TERMS):
            picks = _conjunctions(self.masks[distinct], self.bits[distinct], left, ~self.failed, MAX_TERM_LENGTH, limit)
            fresh = [tuple(self.conditions[distinct[index]] for index in pick) for pick in picks]
            terms |= {term: self._holds(term) for term in fresh}
            if not fresh:
                break
            partial = next((term for term in fresh if (left & ~terms[term]).any()), None)
            if terms[fresh[0]][self.failed].all():
                limit = min(limit, Rule((fresh[0],)).bits + CLOSE_BITS)
            if partial is None or Rule((partial,)).bits + self.bits[0] > limit:
                break
            left = left & ~terms[partial]
        if not terms:
            return found

        # Terms cover every failure exactly when their negations, taken together, hold at none.
        listed = list(terms)
        bits = np.array([Rule((term,)).bits for term in listed])
        covers = _conjunctions(~np.array(list(terms.values())), bits, ~self.failed, self.failed, MAX_TERMS, limit)
        return found + [Rule(tuple(listed[index] for index in cover)) for cover in covers]

    def _simplified(self, rule: Rule) -> Rule:
        """The rule after every change of one condition that makes it simpler."""
        while True:
            simplest = min([rule, *self._drops(rule), *self._swaps(rule, 1), *self._slides(rule)], key=lambda r: r.bits)
            if simplest is rule:
                return rule
            rule = simplest

    def _holds(self, term: Term) -> np.ndarray:
        return np.all([np.ones_like(self.failed), *(condition.holds(self.columns) for condition in term)], axis=0)

    def _requirements(self, rule: Rule) -> Iterator[tuple[int, Condition, Term, np.ndarray, np.ndarray]]:
        """Each condition, with its term's position, the rest of that term, and where it must and must not hold."""
        masks = [self._holds(term) for term in rule.terms]
        for position, term in enumerate(rule.terms):
            needed = self.failed & (np.sum(masks, axis=0) == masks[position])
            for condition in term:
                rest = tuple(other for other in term if other is not condition)
                yield position, condition, rest, needed, ~self.failed & self._holds(rest)

    def _fitting(self, needed: np.ndarray, banned: np.ndarray, most: int) -> list[Condition]:
        fits = self.masks[:, needed].all(axis=1) & ~self.masks[:, banned].any(axis=1)
        return [self.conditions[index] for index in np.flatnonzero(fits)[:most]]

    def _drops(self, rule: Rule) -> Iterator[Rule]:
        """The rule without one term or condition that it does not need."""
        for position, _, rest, needed, banned in self._requirements(rule):
            if not needed.any():
                yield Rule(rule.terms[:position] + rule.terms[position + 1 :])
            elif not banned.any():
                yield rule.with_term(position, rest)

    def _swaps(self, rule: Rule, most: int = 20) -> Iterator[Rule]:
        """The rule with one condition replaced by another that fits as well."""
        for position, _, rest, needed, banned in self._requirements(rule):
            yield from (rule.with_term(position, (*rest, other)) for other in self._fitting(needed, banned, most))

    def _slides(self, rule: Rule) -> Iterator[Rule]:
        """The rule with one bound moved as far as the points allow."""
        for position, condition, rest, needed, banned in self._requirements(rule):
            if condition.is_bound:
                above = condition.op[0] == ">"
                values = condition.measure(self.columns)
                least, greatest = extent(condition.axes)
                low = float(values[banned if above else needed].max(initial=least))
                high = float(values[needed if above else banned].min(initial=greatest))
                for bound in self.vocabulary.bounds(condition.axes, low, high, above, steps=6):
                    yield rule.with_term(position, (*rest, bound))

    def _extensions(self, rule: Rule) -> Iterator[Rule]:
        """The rule with one more condition, about which the points say nothing yet."""
        nowhere = np.zeros_like(self.failed)
        for position, needed in {slot[0]: slot[3] for slot in self._requirements(rule)}.items():
            for condition in self._fitting(needed, nowhere, 60):
                yield rule.with_term(position, (*rule.terms[position], condition))
        yield from (Rule((*rule.terms, (condition,))) for condition in self._fitting(nowhere, ~self.failed, 60))


def _conjunctions(
    masks: np.ndarray, bits: np.ndarray, wanted: np.ndarray, banned: np.ndarray, length: int, limit: float
) -> list[tuple[int, ...]]:
    """Sets of masks, within `limit` bits, that hold together at no banned point and at many wanted ones. Best first."""
    usable = np.flatnonzero((bits <= limit) & masks[:, wanted].any(axis=1) & ~masks[:, banned].all(axis=1))
    hits, misses = (masks[usable][:, points].astype(np.float32) for points in (wanted, banned))
    bits = bits[usable].astype(np.float32)
    share = wanted.sum() / (wanted.sum() + banned.sum())
    worth = max(1.0, -math.log2(share))  # of covering one wanted point, in bits
    beam: list[tuple[int, ...]] = [()]
    found: dict[tuple[int, ...], float] = {}
    for _ in range(length):
        good = np.array([hits[list(pick)].prod(axis=0) for pick in beam]) @ hits.T
        still_bad = np.array([misses[list(pick)].prod(axis=0) for pick in beam])
        bad = still_bad @ misses.T
        cost = np.array([bits[list(pick)].sum() for pick in beam])[:, None] + bits
        useful = (good > 0) & (bad < still_bad.sum(axis=1)[:, None]) & (cost <= limit)

        # Covering every wanted point saves a further term.
        score = good * worth + 12 * (good == wanted.sum()) - cost
        found |= _top(beam, score, useful & (bad == 0))
        # A set that still holds at banned points is scored less a guess at the bits needed to exclude them.
        promise = score - 0.5 * good * np.log2(1 + bad / np.maximum(good, 1)) - 2 * np.log2(1 + bad)
        beam = list(_top(beam, promise, useful & (bad > 0) & (cost + bits.min(initial=limit) <= limit)))
        if not beam:
            break
    return [tuple(usable[list(pick)]) for pick in sorted(found, key=lambda pick: -found[pick])[:BEAM]]


def _top(beam: list[tuple[int, ...]], score: np.ndarray, allowed: np.ndarray) -> dict[tuple[int, ...], float]:
    """The best ways to add one mask to one set in the beam, with their scores."""
    rows, columns = np.nonzero(allowed)
    scores = score[rows, columns]
    best = np.argpartition(-scores, BEAM)[:BEAM] if len(scores) > BEAM else range(len(scores))
    return {tuple(sorted((*beam[rows[i]], int(columns[i])))): float(scores[i]) for i in best}
