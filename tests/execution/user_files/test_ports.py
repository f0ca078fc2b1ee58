from pathlib import Path

import pytest

from workbench.execution.user_files.ports import Given, check_inputs, check_outputs, match_inputs, match_outputs
from workbench.formats.onnx.format import ONNX
from workbench.formats.protocol import ModelFile, Port
from workbench.results.errors import InputError


def file_of(inputs=(), outputs=()):
    def ports(items):
        return tuple(Port(item, "float32", (2, 3)) if isinstance(item, str) else item for item in items)

    return ModelFile(ONNX, Path("m.onnx"), ports(inputs), ports(outputs))


def given(*names, dtype="float32", shape=(2, 3)):
    return [Given(name, dtype, shape) for name in names]


@pytest.mark.parametrize(
    ("ports", "unused", "order"),
    [
        (["types", "ids", "mask"], [], (2, 0, 1)),
        (["", "", ""], [], (0, 1, 2)),
        (["mask", "input.1", "input.2"], [], (1, 0, 2)),
        (["mask", "ids"], [2], (1, 0)),
        (["input.1", "input.2"], [1], (0, 2)),
    ],
)
def test_inputs_are_matched_by_name_and_then_in_order(ports, unused, order):
    assert match_inputs(file_of(ports), given("ids", "mask", "types"), unused) == order


@pytest.mark.parametrize("ports", [["ids"], ["ids", "mask", "types"]])
def test_other_inputs_are_named_on_both_sides(ports):
    with pytest.raises(InputError, match=r"takes \d inputs? \(ids .*the case gives 2 tensors \(ids .*, mask "):
        match_inputs(file_of(ports), given("ids", "mask"))


@pytest.mark.parametrize(
    ("port", "problem"),
    [
        (Port("x", "float32", ("batch", 3)), None),
        (Port("", "float32", (8, 3), bounded=True), None),
        (
            Port("", "float32", (1, 3), bounded=True),
            r"float32\[1, 3\] at most, but sample 4 gives .* out of its bounds",
        ),
        (Port("x", "float32", (8, 3)), r"x as float32\[8, 3\], but sample 4 gives float32\[2, 3\]"),
        (Port("x", "float32", ("a", "b", "c")), "Use inputs of its shape"),
        (Port("x", "float16", (2, 3)), r"as float16\[2, 3\], but sample 4 gives float32"),
    ],
)
def test_an_input_must_have_the_files_dtype_and_fit_its_shape(port, problem):
    if problem is None:
        assert check_inputs(file_of([port]), [0], given("x"), "sample 4") is None
        return
    with pytest.raises(InputError, match=problem):
        check_inputs(file_of([port]), [0], given("x"), "sample 4")


def test_one_side_may_have_more_outputs_only_if_the_others_are_found_by_name():
    assert match_outputs(file_of(outputs=["pooled"]), given("hidden", "pooled")) == {1: 0}
    assert match_outputs(file_of(outputs=["cache", "logits"]), given("logits")) == {0: 1}
    with pytest.raises(InputError, match=r"gives 1 output \(float32\[2, 3\]\), but the model gives 2 tensors"):
        match_outputs(file_of(outputs=["1"]), given("0", "1"))


def test_an_output_that_fits_no_sample_is_refused_but_a_stale_annotation_is_left_to_the_runs():
    dynamic, samples = [Port("x", "float32", ("n", 3))], [given("y", shape=(5, 3))]
    assert check_outputs(file_of(dynamic, ["y"]), {0: 0}, samples, {}) is None
    for file in (file_of(["x"], ["y"]), file_of(dynamic, [Port("y", "float32", ("n", 10))])):
        with pytest.raises(InputError, match=r"gives y as float32\[.*\], but the model gives float32\[5, 3\]"):
            check_outputs(file, {0: 0}, samples, {})
    with pytest.raises(InputError, match="but the model gives int64"):
        check_outputs(file_of(["x"], ["y"]), {0: 0}, [given("y", dtype="int64")], {})
