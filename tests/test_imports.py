"""No files import each other in a circle. The contracts in pyproject.toml check the order of the folders."""

import graphlib

import grimp
import pytest


def circle_in(package):
    """The modules of one circle, if there is any. Lazy imports and those under TYPE_CHECKING count."""
    graph = grimp.build_graph(package, cache_dir=None)
    try:
        graphlib.TopologicalSorter({m: graph.find_modules_directly_imported_by(m) for m in graph.modules}).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def test_the_package_has_no_circle_of_imports():
    assert circle_in("workbench") == set()


@pytest.mark.parametrize("opening", ["def later():", "if TYPE_CHECKING:"])
def test_a_hidden_circle_is_found(tmp_path, monkeypatch, opening):
    (package := tmp_path / "circular").mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("from circular import second\n")
    (package / "second.py").write_text(f"{opening}\n    from circular import first\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert circle_in("circular") == {"circular.first", "circular.second"}
