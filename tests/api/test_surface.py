"""Programs written against a release keep working. `surface.txt` may gain lines, but never lose one."""

import argparse
import inspect
from importlib import import_module
from pathlib import Path

import workbench as wb
from workbench import plots
from workbench.cli.main import _COMMANDS


def surface():
    for prefix, module in (("wb", wb), ("plots", plots)):
        for name in module.__all__:
            item = getattr(module, name)
            yield f"{prefix}.{name}"
            if inspect.isfunction(item) or name in ("Case", "Workbench"):
                for index, parameter in enumerate(inspect.signature(item).parameters.values()):
                    place = index if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
                    required = " required" * (parameter.default is parameter.empty)
                    yield f"{prefix}.{name}({parameter.name}) {place}{required}"
            if inspect.isclass(item):
                yield from (f"{prefix}.{name}.{member}" for member in vars(item) if not member.startswith("_"))
    for command in _COMMANDS:
        import_module(f"workbench.cli.{command}").add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield from (f"workbench {command} {(action.option_strings or [action.dest])[0]}" for action in parser._actions)


def test_the_public_surface_is_the_one_on_record():
    assert sorted(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()
