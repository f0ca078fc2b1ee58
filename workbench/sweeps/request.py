"""What a sweep is asked to do: its checks, and its command line."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from workbench.backends.files import ExportFunction
from workbench.cases.twin import name_of
from workbench.environment.redact import redact, remember_secrets
from workbench.results.errors import InputError
from workbench.rules.space import Space

MAX_EXHAUSTIVE = 10_000  # At a second or more for each point, this many already take hours.


@dataclass(frozen=True)
class SweepRequest:
    source: str | Callable[..., object]
    backend: str  # a SPEC
    params: Mapping[str, Sequence[object]]
    options: Mapping[str, Any] = field(default_factory=dict)  # more of the backend's, as Python values
    settings: Mapping[str, object] = field(default_factory=dict)
    input_paths: tuple[str, ...] = ()
    reference: str | None = None
    runs: int = 3
    max_points: int | None = None
    exhaustive: bool = False
    include: tuple[dict[str, object], ...] = ()  # points to try first, with their values as a log holds them
    seed: int = 0
    against: str | Callable[..., object] | None = None

    def __post_init__(self) -> None:
        typed = dict(re.findall(r",\s*([\w.]+)\s*=([^,]*)", f"{self.backend},{self.reference}"))
        remember_secrets(self.settings, self.params, self.options, typed)
        if isinstance(self.source, nn.Module) or not (callable(self.source) or isinstance(self.source, str)):
            raise InputError(
                f"The case is a {type(self.source).__name__}, which has no settings to vary. Pass CASE text, or a "
                "function that takes the parameters as keywords and returns (module, inputs)."
            )
        if isinstance(self.against, nn.Module):
            raise InputError("A sweep builds the twin anew at each point. Pass against as FILE.py:FUNC or a function.")
        if not isinstance(self.backend, str):
            raise InputError("A sweep takes one backend, such as 'cpu'. Sweep each, and pass the two to wb.compare.")
        for name, value, least in (("runs", self.runs, 1), ("max_points", self.max_points, 1), ("seed", self.seed, 0)):
            if value is not None and (type(value) is not int or value < least):
                raise InputError(f"{name}={value!r} is not a whole number of at least {least}.")
        if both := sorted(self.params.keys() & {*self.settings, *self.options}):
            raise InputError(f"{both[0]} is both fixed and swept. Keep one of the two.")
        size = Space(self.params).size
        if self.exhaustive and size > MAX_EXHAUSTIVE:
            raise InputError(
                f"There are {size:,} points, and at most {MAX_EXHAUSTIVE:,} can be tried one by one. Give fewer "
                "values, or let the sweep search."
            )
        if self.exhaustive and self.max_points is not None and self.max_points < size:
            raise InputError(f"max_points={self.max_points} is too few to try all {size:,} points. Leave it out.")

    @property
    def name(self) -> str:
        if callable(self.source):
            return getattr(self.source, "__name__", "the factory")
        return os.path.basename(self.source) if os.path.exists(self.file or self.source) else self.source

    @property
    def file(self) -> str | None:
        """The case's own file, if it has one."""
        if callable(self.source):
            return None
        return next(
            (p for p in (self.source, self.source.rpartition(":")[0]) if os.path.isfile(os.path.expanduser(p))), None
        )

    @property
    def spec(self) -> str:
        env = {f"env.{name}": value for name, value in self.options.get("env", {}).items()}
        pairs = {name: value for name, value in self.options.items() if name != "env"} | env
        return ",".join([self.backend, *(f"{k}={ExportFunction(v) if callable(v) else v}" for k, v in pairs.items())])

    def command(self) -> str:
        """A shell command, or for a function a Python call, that makes this sweep again. Redacted."""
        given = {"runs": self.runs, "max_points": self.max_points, "reference": self.reference, "seed": self.seed}
        extra: dict[str, object] = {name: value for name, value in given.items() if value}
        if self.against is not None:
            extra["against"] = self.against if isinstance(self.against, str) else name_of(self.against)
        if callable(self.source):
            extra |= {"settings": dict(self.settings), "inputs": self.input_paths, "exhaustive": self.exhaustive}
            keywords = {"backend": self.spec, "params": dict(self.params)} | {k: v for k, v in extra.items() if v}
            return redact(f"wb.sweep({self.name}, {', '.join(f'{k}={v!r}' for k, v in keywords.items())})")
        words = ["workbench", "sweep", self.source, "--backend", self.spec]
        words += [word for name, values in self.params.items() for word in ("--param", f"{name}={param_text(values)}")]
        words += [word for name, value in self.settings.items() for word in ("--set", f"{name}={param_text([value])}")]
        words += [word for path in self.input_paths for word in ("--input", path)]
        words += [word for name, value in extra.items() for word in (f"--{name.replace('_', '-')}", str(value))]
        if self.exhaustive:
            words.append("--exhaustive")
        return shlex.join(map(redact, words))


def checked_params(params: object) -> dict[str, Sequence[object]]:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise InputError("params is not a dict of names and their values. Pass, say, params={'M': range(1, 513)}.")
    checked: dict[str, Sequence[object]] = {}
    for name, values in params.items():
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, set | frozenset):
            values = sorted(values, key=repr)
        if isinstance(values, str | bytes) or not isinstance(values, Sequence):
            raise InputError(f"params[{name!r}] is {values!r:.40}. Pass a list or a range of the values to try.")
        if not isinstance(values, range) and any(isinstance(v, float) and math.isnan(v) for v in values):
            raise InputError(f"{name} holds NaN, which equals nothing, so no rule can name it. Pass the text 'nan'.")
        checked[name] = values
    return checked


def param_text(values: Sequence[object]) -> str:
    """The values, written as `--param` takes them."""
    if isinstance(values, range) and len(values) > 1:
        low, high = sorted((values[0], values[-1]))
        step = abs(values.step)
        return f"{low}..{high}:{step}" if step > 1 else f"{low}..{high}"

    def bare(value: object) -> bool:
        return isinstance(value, str) and value.isidentifier() and value.lower() not in ("true", "false", "none")

    return ",".join(str(value) if bare(value) else repr(value) for value in values)
