"""What each format with nodes must do for a lone file. A new format joins with one line of `planted.PLANTED`."""

import ast
import sys

import pytest

from tests.formats.planted import PLANTED
from workbench.results.investigation import select
from workbench.results.records import Origin, Reproducer

pytestmark = pytest.mark.parametrize("planted", PLANTED.values(), ids=PLANTED)


def imports_of(code):
    statements = list(ast.walk(ast.parse(code)))
    modules = [alias.name for each in statements if isinstance(each, ast.Import) for alias in each.names]
    modules += [each.module for each in statements if isinstance(each, ast.ImportFrom)]
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names


def test_a_sound_file_is_healthy_with_nothing_else_given(investigate, tmp_path, planted):
    inv = investigate(planted.write(tmp_path), backend=planted.backend, runs=1)

    assert inv.verdict == "healthy"
    assert "The reference is " in inv.reason
    assert "The inputs are made from what the file declares" in (inv.folder / "issue.md").read_text()


def test_a_fault_that_is_planted_in_one_node_is_located(investigate, tmp_path, planted):
    (plugin := tmp_path / "planted.py").write_text(planted.plugin)
    backend = f"{planted.backend},plugin={plugin}"
    inv = investigate(planted.write(tmp_path), backend=backend, runs=1, probes=["reduce", "origin"])

    assert [(culprit.op, culprit.proven) for culprit in inv.findings[0].culprits] == [(planted.op, True)]
    assert [origin.party for origin in select(inv, Origin)] == ["plugin"]
    (reproducer,) = select(inv, Reproducer)
    assert imports_of(reproducer.code) <= {"numpy", *planted.packages}
