"""The detection benchmark's results as Markdown."""

import math
from statistics import median

from peers import CHECKS

_FAULTY = ("real", "planted", "small", "quantized-planted")
_SOUND = ("healthy", "architectures", "quantized-healthy")
_SIZES = (
    (0, 0.005),
    (0.005, 0.01),
    (0.01, 0.02),
    (0.02, math.inf),
)  # of small faults, as shares of an operator's output


def summary(results):
    unrunnable = [row["name"] for row in results if row["verdict"] == "does not run"]
    results = [row for row in results if row["verdict"] != "does not run"]
    sets = {name: rows for name in (*_FAULTY, *_SOUND) if (rows := [row for row in results if row["set"] == name])}
    titles = ["Called faulty", "Inconclusive", "Errors", "Kind right", "Culprit right", "Proven", "Reproducer verified"]
    yield from _table(["Set", "Cases", *titles, "Median s to culprit", *CHECKS], map(_ours, sets.items()))
    titles = ["Cases", "No answer", "Blames something", "Culprit right", "Ours right"]
    yield from _table(["Tool", "Set", *titles], _theirs(sets))
    titles = ["Dtype", "Size", "Faults", "Output above the floor", "Caught", "Located", "Smallest located"]
    yield from _table(titles, _by_size([row for row in sets.get("small", ()) if "size" in row]))
    for row in results:
        if problem := _problem(row):
            about = {key: row[key] for key in ("architecture", "dtype", "plant", "size") if key in row}
            yield f"- {row['set']} {row['name']}: {problem} {about or ''}"
    if unrunnable:
        yield f"- Left out, since plain torch cannot build or run their narrow form: {'; '.join(unrunnable)}"


def _ours(named_rows):
    name, rows = named_rows
    verdicts = [row["verdict"] for row in rows]
    located = [
        _count(rows, key) if name in _FAULTY else "" for key in ("kind_right", "culprit_right", "proven", "reproducer")
    ]
    checks = [_count(rows, check) for check in CHECKS]
    counts = [len(rows), *map(verdicts.count, ("faulty", "inconclusive", "error"))]
    return [name, *counts, *located, _median(rows, "to_culprit"), *checks]


def _by_size(rows):
    for dtype in ("bfloat16", "float16"):
        for low, high in _SIZES:
            if own := [row for row in rows if row["dtype"] == dtype and low <= row["size"] < high]:
                caught = sum(row["verdict"] == "faulty" for row in own)
                smallest = min((row["size"] for row in own if row["culprit_right"]), default=math.nan)
                counts = [len(own), _count(own, "above_floor"), caught, _count(own, "culprit_right")]
                yield [dtype, f"{low:.1%} to {high:.1%}", *counts, f"{smallest:.3%}"]


def _theirs(sets):
    for tool in dict.fromkeys(tool for rows in sets.values() for row in rows for tool in row.get("peers", ())):
        for name, rows in sets.items():
            if rows := [row for row in rows if tool in row.get("peers", ())]:
                answers = [row["peers"][tool] for row in rows]
                right = [_count(answers, "right"), _count(rows, "culprit_right")]
                counts = [len(rows), sum(answer["named"] is None for answer in answers), _count(answers, "named")]
                yield [tool, name, *counts, *(right if name in _FAULTY else ["", ""])]


def _problem(row):
    if row["verdict"] != ("faulty" if row["set"] in _FAULTY else "healthy"):
        return f"{row['verdict']}: {row['reason'][:200]}"
    if row["set"] in _FAULTY and not row["culprit_right"]:
        return f"blames {row['culprits'][:2]}"
    return "" if row.get("kind_right", True) else f"{row['kind']} is called {row['kinds']}"


def _count(rows, key):
    return sum(bool(row.get(key)) for row in rows) if any(key in row for row in rows) else ""


def _median(rows, key):
    values = [row[key] for row in rows if row.get(key)]
    return f"{median(values):.1f}" if values else ""


def _table(titles, rows):
    for cells in (titles, ["---"] * len(titles), *rows):
        yield f"| {' | '.join(map(str, cells))} |"
    yield ""
