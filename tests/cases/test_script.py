import random
import subprocess
import sys
import textwrap

import cloudpickle
import numpy as np
import pytest
import torch

from workbench.cases.load import load_case, parameters
from workbench.results.bundled import bundled
from workbench.results.errors import InputError, UnavailableError

UNSEEDED = """
    import dataclasses, random, numpy, torch

    @dataclasses.dataclass
    class Options:
        gain: "float"

    class Net(torch.nn.Linear):
        def forward(self, x):
            return torch.tanh(super().forward(x)) * Options(2.0).gain

    def build(width=3, dtype=torch.float32, bias=True):
        x = torch.randn(2, width) + random.random() + numpy.random.rand()
        return Net(width, 2, bias=bias, dtype=dtype), (x.to(dtype),)

    if __name__ == "__main__":
        raise SystemExit("ran as a script")
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(text, name="my model.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip())
        return f"{tmp_path / name}:build"

    return write


def test_a_file_that_forgets_to_seed_gives_the_same_case_and_leaves_our_generators_alone(write, run):
    def draw(between):
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
        between()
        return torch.rand(1).item(), random.random(), np.random.rand()

    source = write(UNSEEDED)
    first = load_case(source)

    assert draw(lambda: load_case(source)) == draw(lambda: None)
    assert torch.equal(run(first), run(load_case(source)))
    assert first.name == "my model.py:build"


def test_settings_reach_the_function_in_the_type_of_their_defaults(write):
    source = write(UNSEEDED)
    model = load_case(source, {"width": 5, "dtype": "bf16", "bias": "false"}).model

    assert (model.in_features, model.weight.dtype, model.bias) == (5, torch.bfloat16, None)
    assert parameters(source) == {"width": 3, "dtype": torch.float32, "bias": True}
    with pytest.raises(InputError, match=r"no setting 'widht'\. Did you mean width\? Its settings: width, dtype, bias"):
        load_case(source, {"widht": 5})


def test_a_callable_is_treated_like_a_files_function():
    def layer(width):
        return torch.nn.Linear(width, 1), torch.ones(width)

    case = load_case(layer, {"width": 4})

    assert case.name == "layer"
    assert torch.equal(case.model.weight, load_case(layer, {"width": 4}).model.weight)
    with pytest.raises(InputError, match="needs a value for width"):
        load_case(layer)


def test_edits_to_the_file_and_its_neighbours_are_read_afresh(write):
    text = "import torch, sizes\ndef build():\n    return torch.nn.Linear(sizes.WIDTH, {}), torch.ones(1)"
    shapes = []
    for folder, width, outputs in [("a", 2, 3), ("a", 20, 4), ("b", 7, 4)]:
        write(f"WIDTH = {width}", f"{folder}/sizes.py")
        shapes.append(tuple(load_case(write(text.format(outputs), f"{folder}/case.py")).model.weight.shape))

    assert shapes == [(3, 2), (4, 20), (4, 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import torch\ndef build():\n    torch.nn.Linear(2, 2)(torch.ones(3))", r"model\.py, line 3: RuntimeError: "),
        ("import not_installed", r"line 1: ModuleNotFoundError: No module named 'not_installed'\n    import not_"),
        ("def build(:\n", r"model\.py, line 1: SyntaxError"),
        ("import sys\nsys.exit(1)", "under `if __name__"),
        ("def biuld(): ...", r"no function 'build'\. Did you mean biuld"),
        ("def build(): ...", "returned a NoneType"),
    ],
)
def test_a_mistake_in_the_file_is_an_input_error_that_says_where(write, text, message):
    with pytest.raises(InputError, match=message):
        load_case(write(text))


def test_a_worker_gets_the_same_case_by_pickle_or_by_running_the_file_with_torch_alone(write, run, tmp_path):
    source = write(UNSEEDED)
    case = load_case(source)
    (tmp_path / "model.pkl").write_bytes(cloudpickle.dumps(case.model))
    program = f"""
import pickle, sys
sys.modules.update(dict.fromkeys(["PIL", "safetensors", "pandas", "diffusers", "transformers"]))
pickled = pickle.load(open({str(tmp_path / "model.pkl")!r}, "rb"))
from workbench.cases.script import call_file
case = call_file({source!r}, {{}})
print(pickled(*case.inputs).tolist(), case.model(*case.inputs).tolist())
del sys.modules["PIL"], sys.modules["safetensors"]
from workbench.cases.load import parameters
print(parameters("qwen3.5-vision")["attention"], parameters("sd-vae")["size"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=bundled())

    assert done.stdout == f"{run(case).tolist()} {run(case).tolist()}\nsdpa 128\n", done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "sd_vae",
            r"Did you mean sd-vae\? Use one of sd-vae, smolvlm-vision, qwen3.5-vision, linear-8da4w, soft-mask;",
        ),
        ("", "is not a case"),
        ("missing.py:build", "There is no file"),
        ("missing.pt2", "There is no file"),
    ],
)
def test_an_unknown_case_lists_the_valid_ones(source, message):
    with pytest.raises(InputError, match=message):
        load_case(source)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(UnavailableError, match=r"pip install diffusers$"):
        load_case("sd-vae", {"checkpoint": "random"})
