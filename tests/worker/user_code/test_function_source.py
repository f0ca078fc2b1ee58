import functools

import pytest

from workbench.cases.script import import_function
from workbench.results.errors import UnavailableError
from workbench.worker.user_code.function_source import DEFINES, function_source

FILE = """
import collections, enum, os.path as paths, torch
import xml.dom.minidom
from fractions import Fraction
from neighbour import twice

SECRET, STEP, HALF = "private", 3, None
HALF = Fraction(1, 2)


class PrivateModel(torch.nn.Module):
    def forward(self, x):
        return x


class Pass:
    def __call__(self, x):
        return x + STEP


def export(model, inputs):
    SECRET = "a local name"
    tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
    return twice(Pass()(model)) * HALF, paths.basename(inputs), tag, SECRET


MODEL = PrivateModel()
bound = lambda model, inputs: MODEL
"""


def rebuilt(function):
    exec(source := function_source(function), scope := {})
    return scope[DEFINES](), source


@pytest.fixture
def file(tmp_path):
    (tmp_path / "neighbour.py").write_text("def twice(x):\n    return 2 * x\n")
    (tmp_path / "mine.py").write_text(FILE)
    return tmp_path / "mine.py"


def test_the_source_holds_all_that_the_function_needs_and_nothing_else(file):
    function, source = rebuilt(import_function(f"{file}:export"))
    assert function(1, "a/b") == (4, "b", "a", "a local name")
    assert not any(word in source for word in ("rivate", "neighbour", "collections"))


def test_a_closure_and_a_partial_keep_their_values():
    factor = 5

    def export(model, inputs, *, offset):
        return model * factor + offset

    assert rebuilt(functools.partial(export, offset=2))[0](3, ()) == 17


def test_a_function_that_a_library_has_wrapped_is_imported_under_its_public_name():
    from executorch.exir import to_edge_transform_and_lower

    function, source = rebuilt(lambda model, inputs: to_edge_transform_and_lower)
    assert function(None, ()) is to_edge_transform_and_lower
    assert "from executorch.exir import to_edge_transform_and_lower" in source


def test_a_function_that_holds_the_model_is_not_printed(file):
    with pytest.raises(UnavailableError, match="MODEL is a PrivateModel, which a script cannot hold"):
        function_source(import_function(f"{file}:bound"))
