"""With dynamic shapes, one program runs the case's samples and some that are made at other sizes."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import workbench as wb
from workbench.cases.dynamic import declared_sizes
from workbench.cases.load import load_case
from workbench.graph.sizes import Size, resized
from workbench.results.errors import InputError
from workbench.results.investigation import not_checked

ROWS = Dim("rows", min=1, max=12)


class Pair(nn.Module):
    def forward(self, x, extra):
        return x.sum() + extra["y"].sum()


class Halves(nn.Module):
    def forward(self, x):
        gate, value = x.tanh().chunk(2, -1)
        return gate * value


class Windows(nn.Module):
    def forward(self, x):
        return x.unfold(0, 3, 1).sum(-1)


def rows(count):
    return torch.linspace(-2, 2, count * 8).view(count, 8)


def pair(*lengths):
    return [(rows(first), {"y": rows(second)}) for first, second in lengths]


@pytest.mark.parametrize(
    "shapes",
    [
        {"extra": {"y": {0: 2 * ROWS + 1}}, "x": {0: ROWS}},
        ((ROWS, None), {"y": (2 * ROWS + 1, Dim.STATIC)}),
        [{-2: ROWS, 1: 8}, {"y": {0: 2 * ROWS + 1}}],
    ],
)
def test_reads_each_form_that_torch_export_takes(shapes):
    sizes = declared_sizes(wb.Case(Pair(), pair((2, 5), (4, 9)), dynamic_shapes=shapes))

    assert sizes == ((Size(0, "rows", 1, 12),), (Size(0, "rows", 1, 12, scale=2, offset=1),))
    assert [len(tensor) for tensor in resized(sizes, (rows(2), rows(5)), {"rows": 7})] == [7, 15]


@pytest.mark.parametrize(
    ("lengths", "shapes", "message"),
    [
        ((13, 3), {"x": {0: ROWS}}, "Sample 1 does not fit .*dimension 0 of x is 13, and its bounds are 1 to 12"),
        ((4, 4), {"x": {0: ROWS}}, "dimension 0 of extra.y is 4, but it is not dynamic"),
        ((4, 5), {"x": {0: ROWS}, "extra": {"y": {0: ROWS}}}, "is 5, which does not go with rows=4"),
        ((3, 3), {"z": {0: ROWS}}, r"names 'z', which is not among the arguments \(x, extra\)"),
        ((3, 3), {"x": {2: ROWS}}, r"for x, of shape \[3, 8\]"),
        ((3, 3), {"x": {0: "rows"}}, "has 'rows' for dimension 0 of x"),
    ],
)
def test_samples_and_shapes_that_do_not_fit_are_a_clear_error(lengths, shapes, message):
    with pytest.raises(InputError, match=message):
        declared_sizes(wb.Case(Pair(), pair((3, 3), lengths), dynamic_shapes=shapes))


def test_a_pt2_brings_its_bounds(tmp_path):
    torch.export.save(torch.export.export(Halves(), (rows(4),), dynamic_shapes=({0: ROWS},)), tmp_path / "a.pt2")
    assert declared_sizes(load_case(str(tmp_path / "a.pt2"))) == ((Size(0, "n", 1, 12, hint="AUTO"),),)


def test_tries_the_bounds_and_sizes_between_in_several_orders(investigate):
    inv = investigate(wb.Case(Windows(), (rows(4),), dynamic_shapes=({0: ROWS},)), runs=3)

    lengths = inv.runs.hash.map(lambda name: len(inv.tensor(name)) + 2)
    assert lengths.groupby(inv.runs.process).apply(list).tolist() == [[4, 12, 5, 9], [4, 5, 9, 12], [12, 9, 5, 4]]
    assert (inv.verdict, not_checked(inv)) == (
        "healthy",
        ["The sizes rows=1, for which no valid inputs could be made."],
    )


def test_replays_the_order_in_which_a_size_failed(investigate, planted_device):
    on_the_first_call = "call.number == 0 and len(call.args[0]) == 12"
    device = planted_device(dict(effect="scale", op="tanh", when=on_the_first_call))
    inv = investigate(
        wb.Case(Halves(), (rows(4),), dynamic_shapes=({0: ROWS},)), backend=device, runs=3, probes=["locate"]
    )

    assert (inv.findings[0].sample, inv.culprit.op) == (1, "aten.tanh.default")
    assert "Sample 1 is one that we made, at rows=12" in inv.reason


def test_executorch_1_6_fixes_a_dynamic_size_at_chunk(investigate):
    case = wb.Case(Halves(), [(rows(4),), (rows(3),)], dynamic_shapes=({0: Dim("rows", min=3, max=5)},))
    inv = investigate(case, backend="executorch", runs=1, probes=["dynamic", "reduce", "workaround"])

    answers = {each.probe: each.answer for each in inv.hypotheses}
    assert (inv.findings[0].kind, inv.findings[0].sample, answers["dynamic"]) == ("refused", 1, "confirmed")
    assert "aten.chunk.default" in [culprit.op for culprit in inv.findings[0].culprits]
    assert "model.dynamic_shapes = [{0: torch.export.Dim.AUTO(" in (inv.folder / "repro.py").read_text()
    assert "_check_ir_validity=False" in inv.workarounds[0].code


def test_an_engine_with_static_shapes_only_is_not_cleared(investigate):
    case = wb.Case(nn.Tanh(), (rows(2),), dynamic_shapes=({0: Dim("rows", min=2, max=3)},))
    inv = investigate(case, backend="openvino,static=True", runs=1)

    assert (inv.verdict, inv.runs.status.tolist()) == ("inconclusive", ["ok", "ok"])
    assert "cannot take dynamic shapes" in inv.reason


def test_a_sweep_over_a_dynamic_size_builds_once(tmp_path):
    def build(count=2):
        return wb.Case(nn.Softsign(), (rows(count),), dynamic_shapes=({0: ROWS},))

    cache = Path(os.environ["WORKBENCH_CACHE"])
    before = set(cache.glob("*/model.onnx"))
    sweep = wb.sweep(build, backend="onnxruntime", params={"count": [1, 7]}, runs=1, out=tmp_path, progress=False)

    assert sweep.points.verdict.tolist() == ["healthy", "healthy"]
    assert len(set(cache.glob("*/model.onnx")) - before) == 1


class Mean(nn.Module):
    def forward(self, x):
        return x.sum(0) / int(x.shape[0])


@pytest.mark.filterwarnings("ignore")
def test_a_size_that_is_baked_into_a_file_shows_with_one_sample(investigate, tmp_path):
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(Mean(), (rows(4),), tmp_path / "mean.onnx", dynamo=False, **axes)
    inv = investigate(Mean(), (rows(4) + 1,), f"onnxruntime,file={tmp_path / 'mean.onnx'}", runs=1, probes=[])

    assert inv.runs.status.tolist() == ["ok", "wrong", "wrong", "wrong", "wrong"]
    assert "Sample 1 is one that we made, at batch=9" in inv.reason
