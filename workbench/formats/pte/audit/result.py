"""The result of an audit, and its forms: a table, a dict, text and HTML."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.formats.pte.audit.declared import CPU, Method, Partition
from workbench.formats.pte.audit.hazards import Hazard
from workbench.formats.pte.audit.precision import Precision
from workbench.results.words import count

if TYPE_CHECKING:
    import pandas as pd


class AuditRow(NamedTuple):
    """One operator call."""

    method: str
    partition: int
    runs_on: str
    operator: str
    dtypes: str
    storage: str
    layout: str


@dataclass(frozen=True, repr=False)
class Audit:
    """What a `.pte` declares. It shows itself in a notebook."""

    name: str
    size: int  # Of the file, in bytes.
    methods: tuple[Method, ...]
    precision: Precision
    hazards: tuple[Hazard, ...]
    notes: tuple[str, ...]
    release: str | None = None  # Of the runtime that the hazards are for. None stands for any.

    @property
    def operators(self) -> "pd.DataFrame":
        """One row for each operator call, in order. A delegate whose format is unknown gets a single row."""
        import pandas as pd

        return pd.DataFrame([row for method in self.methods for row in _rows(method)], columns=list(AuditRow._fields))

    def to_dict(self) -> dict[str, Any]:
        """Return the audit as strict JSON data."""
        return {
            "format": 1,
            "file": self.name,
            "bytes": self.size,
            "release": self.release,
            "precision": asdict(self.precision),
            "hazards": [asdict(hazard) for hazard in self.hazards],
            "notes": list(self.notes),
            "methods": [_method_dict(method) for method in self.methods],
            "operators": [row._asdict() for method in self.methods for row in _rows(method)],
        }

    def to_text(self) -> str:
        """Return the audit for a terminal, with like operators counted together."""
        return self._render("audit.txt.j2").rstrip()

    def _repr_html_(self) -> str:
        return self._render("audit.html.j2")

    def __repr__(self) -> str:
        return f"<Audit of {self.name}: hazards={[hazard.kind for hazard in self.hazards]}>"

    def _render(self, template: str) -> str:
        import jinja2

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("workbench.formats.pte.audit"),
            autoescape=jinja2.select_autoescape(["html.j2"]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        helpers = {"placement": _placement, "options": _options, "tally": _tally, "align": _align}
        return environment.get_template(template).render(audit=self, **helpers)


def _rows(method: Method) -> Iterator[AuditRow]:
    for index, partition in enumerate(method.partitions):
        if partition.operators is None:
            yield AuditRow(method.name, index, partition.backend, "(not readable)", "", "", "")
        for operator in partition.operators or ():
            operands = list(operator.operands)
            dtypes = _distinct(operand.dtype for operand in operands)
            storage = _distinct(operand.storage for operand in operands)
            layout = _distinct(operand.layout for operand in operands)
            yield AuditRow(method.name, index, partition.backend, operator.name, dtypes, storage, layout)


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(filter(None, values)))


def _method_dict(method: Method) -> dict[str, object]:
    def specs(side: str) -> list[dict[str, object]]:
        tensors = getattr(method.signature, side)
        return [{**asdict(tensor), "shape": [*tensor.shape], "dim_order": [*tensor.dim_order]} for tensor in tensors]

    partitions = [{"runs_on": part.backend, "options": dict(part.options)} for part in method.partitions]
    return {"name": method.name, "inputs": specs("inputs"), "outputs": specs("outputs"), "partitions": partitions}


def _placement(method: Method) -> str:
    by_backend: dict[str, list[Partition]] = {}
    for partition in method.partitions:
        by_backend.setdefault(partition.backend, []).append(partition)
    on_cpu = sum(len(partition.operators or ()) for partition in by_backend.pop(CPU, []))
    phrases = []
    for backend, calls in by_backend.items():
        readable = all(call.operators is not None for call in calls)
        operators = count(sum(len(call.operators or ()) for call in calls), "operator") if readable else "unread graphs"
        phrases.append(f"{operators} in {count(len(calls), 'call')} to {backend}")
    return "; ".join([*(phrases or ["nothing delegated"]), f"{count(on_cpu, 'operator')} left on the CPU"])


def _options(method: Method) -> str:
    return _distinct(f"{key}={value}" for partition in method.partitions for key, value in partition.options.items())


def _tally(method: Method) -> list[tuple[str, ...]]:
    """Return a header, then a line for each distinct use of an operator, grouped by where it runs."""
    counts = Counter((row.runs_on, row.operator, row.dtypes, row.storage, row.layout) for row in _rows(method))
    lines = [(*use[:2], f"{calls:,}", *use[2:]) for use, calls in counts.items()]
    header = ("runs on", "operator", "calls", "dtypes", "storage", "layout")
    return [header, *sorted(lines, key=lambda line: line[0])] if lines else []


def _align(lines: list[tuple[str, ...]]) -> list[str]:
    # The cap keeps one long name from widening every line.
    widths = [min(max(map(len, column)), 60) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
