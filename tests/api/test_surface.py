"""Programs written against a release keep working. `surface.txt` may gain lines, but never lose one."""

import argparse
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import workbench as wb
from workbench import plots
from workbench.backends.registry import DEVICES, backend_class, backend_names
from workbench.backends.spec import COMMON
from workbench.cases.load import CATALOGUE, parameters
from workbench.cli.main import _COMMANDS
from workbench.formats.pte.audit.hazards import Hazard
from workbench.formats.pte.audit.precision import Precision
from workbench.formats.pte.audit.result import Audit
from workbench.probes.registry import PROBES, options_of
from workbench.results.records import Culprit, Finding, Hypothesis, Run, Workaround

RETURNED = (Finding, Culprit, Hypothesis, Workaround, Run, Audit, Hazard, Precision)
UNDOCUMENTED = {"wb.Comparison.before", "wb.Comparison.after", "wb.Comparison.rows", "Audit.methods"}


def members(prefix, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {f"{prefix}.{name}" for name in (*vars(kind), *fields) if not name.startswith("_")} - UNDOCUMENTED


def python_names():
    for prefix, module in (("wb", wb), ("plots", plots)):
        for name in module.__all__:
            item = getattr(module, name)
            yield f"{prefix}.{name}"
            if inspect.isfunction(item) or name in ("Case", "Workbench"):
                for index, parameter in enumerate(inspect.signature(item).parameters.values()):
                    place = index if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
                    required = " required" * (parameter.default is parameter.empty and "var_" not in str(place))
                    yield f"{prefix}.{name}({parameter.name}) {place}{required}"
            if inspect.isclass(item):
                yield from members(f"{prefix}.{name}", item)
    for kind in RETURNED:
        yield from members(kind.__name__, kind)


def names_in_text():
    for command in _COMMANDS:
        import_module(f"workbench.cli.{command}").add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield from (f"workbench {command} {(action.option_strings or [action.dest])[0]}" for action in parser._actions)
    yield from (f"backend *,{option}" for option in COMMON)
    for name in backend_names():
        kind, fixed = backend_class(name, vendor=name in DEVICES)
        yield from (f"backend {name},{option}" for option in inspect.signature(kind).parameters if option not in fixed)
    for name in CATALOGUE:
        yield from (f"case {name} {setting}" for setting in parameters(name))
    for name in PROBES:
        yield from (f"probe {name}", *(f"probe {name} {option}" for option in options_of(name)))


def surface():
    return sorted([*python_names(), *names_in_text()])


def test_the_public_surface_is_the_one_on_record():
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()
