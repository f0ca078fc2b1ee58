"""Methods, weights in .ptd files and state, for a .pte with no model. The real bug is ExecuTorch 1.6.0's."""

import copy
import shutil

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

from workbench.formats.choices import Choices
from workbench.formats.graph import Values
from workbench.formats.pte.data_files import merge, stored_in
from workbench.formats.pte.writing import write_weights
from workbench.formats.registry import read_file
from workbench.results.errors import InputError
from workbench.results.investigation import select
from workbench.results.records import Engine

IDS = torch.tensor([[0, 4, 2]])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.project = nn.Embedding(5, 4), nn.Linear(4, 4)

    def forward(self, ids):
        first, second = self.project(self.table(ids)).chunk(2, -1)
        return torch.cat([first * second, first], -1).softmax(-1)


class OffsetNorm(nn.Module):
    def forward(self, x):
        return nn.functional.group_norm(x + 1000, 2).sigmoid()


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    return Encoder().eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("pte")
    methods = {
        "encode": torch.export.export(encoder, (IDS,)),
        "norm": torch.export.export(OffsetNorm(), (torch.ones(1, 4, 16, 16),)),
        "total": torch.export.export(Total(), (torch.ones(4),)),
    }
    methods["delegated"] = copy.deepcopy(methods["norm"])
    lowered = to_edge_transform_and_lower(
        methods, partitioner={"delegated": [XnnpackPartitioner()]}, constant_methods={"get_width": 4}
    )
    program = lowered.to_executorch(ExecutorchBackendConfig(external_constants=True))
    (folder / "m.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(folder)
    next(folder.glob("*.ptd")).rename(folder / "weights.ptd")
    return folder


@pytest.fixture
def pte(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "shipped") / "m.pte"


def read(pte, **choices):
    return read_file(pte, choices=Choices(**{"method": "encode", **choices}))


def test_a_method_runs_with_the_ptd_beside_it_and_the_others_are_named(investigate, pte):
    inv = investigate(pte, backend="executorch,method=encode", runs=1)

    assert inv.verdict == "healthy"
    assert "The reference is the file computed exactly" in inv.reason
    assert "other methods: delegated, norm, total. Only encode ran" in inv.reason


def test_beside_its_model_the_ptd_that_data_names_is_the_one_that_runs(investigate, pte, encoder, tmp_path):
    content = bytearray((pte.parent / "weights.ptd").read_bytes())
    table = stored_in([pte.parent / "weights.ptd"])["table.weight"]
    content[table.offset : table.offset + table.size] = bytes(table.size)
    (stale := tmp_path / "stale.ptd").write_bytes(content)
    own = f"executorch,file={pte},method=encode"

    inv = investigate(encoder, (IDS,), backend=[own, f"{own},data={stale}"], runs=1, probes=[])

    assert [run.status for run in inv.runs.itertuples()] == ["ok", "wrong"]


@pytest.mark.parametrize("method", ["norm", "delegated"])
def test_the_group_norm_of_the_cpu_kernels_is_located_with_no_model(investigate, pte, method):
    inv = investigate(pte, backend=f"executorch,method={method}", runs=1, probes=["locate"])

    assert (inv.verdict, inv.culprit.op, inv.culprit.proven) == ("faulty", "aten.native_group_norm.out", True)


def test_a_files_own_state_is_no_instability(investigate, pte):
    inv = investigate(pte, backend="executorch,method=total", runs=6)

    assert (inv.verdict, inv.findings) == ("inconclusive", [])
    assert "loaded anew for each" in select(inv, Engine)[0].not_checked[0]


def test_every_tap_of_a_rewritten_file_is_what_pytorch_computes(pte, encoder):
    graph = read(pte).graph
    names = [name for node in graph.nodes for name in node.outputs]
    program = Runtime.get().load_program(graph.write(graph.nodes, dict.fromkeys(graph.inputs), names))
    taps = dict(zip(names, program.load_method("encode").execute([IDS]), strict=True))

    for node, results in Values(graph, [IDS.numpy()]).compute(graph):
        for name, expected in zip(node.outputs, results, strict=True):
            np.testing.assert_allclose(taps[name], expected, atol=1e-6)
    torch.testing.assert_close(taps[graph.outputs[0]], encoder(IDS))


def test_a_reproducers_lines_compute_what_the_nodes_do(pte, encoder):
    graph = read(pte).graph
    values = dict.fromkeys(name for node in graph.nodes for name in (*node.inputs, *node.outputs))
    names = {name: f"v{index}" for index, name in enumerate(values)}
    exec(graph.script(graph.nodes, names) + graph.evaluators[0].script(graph.nodes, {}), scope := {})
    weights = {names[name]: graph.weight(name).copy() for name in graph.weights}

    (output,) = scope["reference"]({names[graph.inputs[0]]: IDS.numpy()}, weights)

    np.testing.assert_allclose(output, encoder(IDS).detach(), atol=1e-6)


def test_weights_in_several_files_are_found_and_merged(pte, encoder, tmp_path):
    whole = (pte.parent / "weights.ptd").rename(tmp_path / "whole.ptd")
    for number, (key, each) in enumerate(stored_in([whole]).items()):
        entry = {"key": key, "tensor_layout": each.layout}, whole, each.offset, each.size
        write_weights(pte.parent / f"shard{number}.ptd", [entry])

    shards = read(pte).data.values()
    merge(shards, merged := tmp_path / "merged.ptd")

    assert len(shards) == 3
    program = Runtime.get().load_program(pte, data_path=merged)
    torch.testing.assert_close(program.load_method("encode").execute([IDS])[0], encoder(IDS))


def test_an_operator_that_executorch_does_not_have_is_never_called(pte):
    pte.write_bytes(pte.read_bytes().replace(b"aten::embedding", b"aten::from_file"))

    assert read(pte).graph is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ptd: ptd.unlink(), "none beside it has project.bias.*data=PATH"),
        (lambda ptd: ptd.write_bytes(ptd.read_bytes()[:-200]), "weights.ptd is damaged or cut short"),
        (lambda ptd: ptd.write_text("version https://git-lfs"), "weights.ptd is no .ptd"),
        (lambda ptd: shutil.copy(ptd, ptd.with_name("old.ptd")), "old.ptd and weights.ptd have the same weights"),
        (lambda ptd: ptd.symlink_to(ptd.rename(ptd.parents[1] / "outside.ptd")), "leads out of that folder"),
    ],
)
def test_a_missing_or_doubtful_ptd_is_refused(pte, change, message):
    change(pte.parent / "weights.ptd")

    with pytest.raises(InputError, match=message):
        read(pte)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("executorch", "has the methods delegated, encode, norm, total, and none named forward.*method="),
        ("executorch,method=decode", "no method named decode"),
        (["executorch,method=encode", "executorch-xnnpack,method=norm"], "the same method= and data="),
        ("executorch,method=encode,data=gone.ptd", "Cannot read .*gone.ptd"),
    ],
)
def test_a_wrong_choice_is_refused_at_once(investigate, pte, backend, message):
    with pytest.raises(InputError, match=message):
        investigate(pte, backend=backend)
