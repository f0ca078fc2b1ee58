import onnx
import pytest
import torch
from onnx import parser

from workbench.formats.onnx.format import ONNX
from workbench.formats.protocol import ModelFile
from workbench.formats.registry import copy_file, read_file
from workbench.results.errors import InputError


def save(path, op):
    text = f'<ir_version: 9, opset_import: ["": 18]> g (float[4] x) => (float[4] y) {{ y = {op}(x) }}'
    onnx.save(parser.parse_model(text), path)
    return path


def test_a_file_is_parsed_again_only_once_it_has_changed(tmp_path):
    file = read_file(path := save(tmp_path / "m.onnx", "Relu"))
    copy = copy_file(file, tmp_path / "ours" / "m.onnx")
    assert read_file(path) is file
    assert read_file(copy.path).parsed is file.parsed

    save(path, "Sigmoid")
    assert [node.op for node in read_file(path).graph.nodes] == ["Sigmoid"]
    with pytest.raises(InputError, match="changed while it was being read"):
        copy_file(file, tmp_path / "later" / "m.onnx")


def test_an_investigation_parses_its_file_once(investigate, tmp_path, monkeypatch):
    read, paths = ONNX.read, []
    monkeypatch.setattr(ONNX, "read", lambda path: paths.append(path) or read(path))
    path = save(tmp_path / "m.onnx", "Relu")

    assert investigate(torch.nn.ReLU(), (torch.randn(4),), "onnxruntime", file=path, runs=1).verdict == "healthy"
    assert paths == [path]


def test_weights_that_are_found_by_the_files_name_follow_it(tmp_path):
    (tmp_path / "m.onnx").write_text("nodes")
    (tmp_path / "m.bin").write_text("weights")
    file = ModelFile(ONNX, tmp_path / "m.onnx", (), (), data={"m.bin": tmp_path / "m.bin"}, data_shares_stem=True)

    copy = copy_file(file, tmp_path / "ours" / "model.onnx")

    assert (tmp_path / "ours" / "model.bin").read_text() == "weights"
    assert copy.digest() == file.digest()
