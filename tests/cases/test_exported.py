import copy

import cloudpickle
import pytest
import torch

from workbench.cases.load import load_case
from workbench.formats.protocol import ModelFile, Port
from workbench.formats.pte.format import PTE
from workbench.results.errors import InputError


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.GELU())
        self.offset = torch.tensor(0.5)

    def forward(self, x, *, gain):
        with torch.no_grad():
            y = self.blocks(x)[:, :, 1:] * gain + self.offset
        return {"y": torch.cond(y.sum() > 0, torch.sin, torch.cos, (y.flatten(1),)), "top": y.max(1).indices}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, x, gain = Net().eval(), torch.randn(2, 3, 4, 4), torch.tensor([2.0])
    path = tmp_path_factory.mktemp("exported") / "net.pt2"
    torch.export.save(torch.export.export(model, (x,), {"gain": gain}), path)
    return path, model, x, gain


def test_a_pt2_runs_on_its_example_inputs_and_behaves_as_any_module(saved):
    path, model, x, gain = saved
    case = load_case(str(path))
    carried = copy.deepcopy(cloudpickle.loads(cloudpickle.dumps(case.model))).train().eval()

    torch.testing.assert_close(carried(*case.inputs), tuple(model(x, gain=gain).values()), rtol=0, atol=0)
    assert set(carried.state_dict()) == {*model.state_dict(), "offset"}
    assert case.name == "net.pt2"


def test_a_pt2_exports_again_with_its_layers_names(saved):
    case = load_case(str(saved[0]))
    program = torch.export.export(case.model, case.inputs)

    nodes = [n for m in program.graph_module.modules() if hasattr(m, "graph") for n in m.graph.nodes]
    (gelu,) = [node for node in nodes if node.target is torch.ops.aten.gelu.default]
    assert list(gelu.meta["nn_module_stack"].values())[-1][0] == "blocks.2"


def test_a_pt2_is_fed_the_layout_that_was_exported(saved, tmp_path):
    path, _, x, gain = saved
    torch.save({"gain": gain, "x": x.contiguous(memory_format=torch.channels_last)}, tmp_path / "in.pt")

    case = load_case(str(path), {}, [tmp_path / "in.pt"])

    assert torch.equal(case.inputs[0][0], x) and case.inputs[0][0].is_contiguous()
    assert case.notes[0].startswith("in.pt is laid out as channels-last, but the input x is contiguous")


def test_a_dynamic_pt2_takes_inputs_within_its_range(tmp_path, run):
    rows = {0: torch.export.Dim("rows", max=8)}
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(2, 3),), dynamic_shapes=(rows,))
    torch.export.save(program, tmp_path / "relu.pt2")
    for count in (5, 9):
        torch.save(torch.ones(count, 3), tmp_path / f"{count}.pt")

    assert run(load_case(str(tmp_path / "relu.pt2"), {}, [tmp_path / "5.pt"]))[0].shape == (5, 3)
    with pytest.raises(InputError, match="not exported for these inputs"):
        load_case(str(tmp_path / "relu.pt2"), {}, [tmp_path / "9.pt"])


def test_a_pt2_without_example_inputs_needs_the_users(tmp_path, run):
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    program.example_inputs = None
    torch.export.save(program, tmp_path / "relu.pt2")
    (tmp_path / "x.txt").write_text("-1 2")

    assert run(load_case(str(tmp_path / "relu.pt2"), {}, [tmp_path / "x.txt"]))[0].tolist() == [0, 2]
    with pytest.raises(InputError, match="without example inputs"):
        load_case(str(tmp_path / "relu.pt2"))


def test_a_file_that_is_no_pt2_is_an_input_error(tmp_path):
    (tmp_path / "a.pt2").write_text("hello")
    with pytest.raises(InputError, match=r"Cannot read a\.pt2"):
        load_case(str(tmp_path / "a.pt2"))


@pytest.mark.parametrize(
    ("dim_order", "strides", "notes"), [((0, 1, 2, 3), (24, 8, 4, 1), 0), ((0, 2, 3, 1), (24, 1, 12, 3), 1)]
)
def test_a_pte_gets_inputs_in_its_declared_order(tmp_path, monkeypatch, dim_order, strides, notes):
    (tmp_path / "m.pte").touch()
    port = Port("", "float32", (1, 3, 2, 4), dim_order=dim_order)
    monkeypatch.setattr(PTE, "read_with", lambda path, choices: ModelFile(PTE, path, (port,), ()))
    monkeypatch.setattr(PTE, "graph", lambda file: None)
    x = torch.arange(24.0).view(1, 3, 2, 4)
    torch.save(x, tmp_path / "x.pt")
    torch.save(x.permute(0, 2, 3, 1), tmp_path / "nhwc.pt")
    torch.empty_strided(x.shape, strides).copy_(x).as_strided((24,), (1,)).numpy().tofile(tmp_path / "x.bin")

    def load(*names):
        return load_case(str(tmp_path / "m.pte"), {}, [tmp_path / name for name in names])

    loaded = load("x.pt", "x.bin")

    assert [(tensor.tolist(), tensor.stride()) for (tensor,) in loaded.inputs] == [(x.tolist(), strides)] * 2
    assert len(loaded.notes) == notes
    with pytest.raises(InputError, match="Reorder its dimensions"):
        load("nhwc.pt")
    assert [tensor.stride() for (tensor,) in load().inputs] == [strides]
