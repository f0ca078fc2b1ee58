"""Every file here is made in a temporary folder. `secret.bin` stands for whatever lies outside the model's own."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from workbench.formats.registry import copy_file, read_file
from workbench.results.errors import InputError

VALUES = np.arange(4, dtype=np.float32)


def external(*locations, **keys):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in [*(("location", location) for location in locations), *keys.items()]:
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def model_with(tensor, place="initializer"):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy")
    model = helper.make_model(helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y]))
    constant = helper.make_node("Constant", [], ["w"], value=tensor)
    if place.startswith("function"):
        model.graph.node.insert(0, helper.make_node("F", [], ["w"], domain="own"))
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "attribute":
        model.graph.node.insert(0, constant)
    elif place == "subgraph":
        inner = helper.make_node("If", ["x"], ["w"], then_branch=helper.make_graph([], "inner", [], [], [tensor]))
        model.graph.node.append(helper.make_node("Loop", [], ["w"], body=helper.make_graph([inner], "body", [], [])))
    elif place == "function":
        model.functions.append(helper.make_function("own", "F", [], ["w"], [constant], []))
    elif place == "function's default":
        default = helper.make_attribute("value", tensor)
        model.functions.append(helper.make_function("own", "F", [], ["w"], [], [], attribute_protos=[default]))
    else:
        model.graph.sparse_initializer.add().values.CopyFrom(tensor)
    return model


@pytest.fixture
def save(tmp_path):
    (tmp_path / "model" / "data").mkdir(parents=True)
    for path in ("secret.bin", "model/data/w.bin"):
        VALUES.tofile(tmp_path / path)
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "secret.bin")
    (tmp_path / "model" / "up").symlink_to(tmp_path)

    def save(model):
        (path := tmp_path / "model" / "m.onnx").write_bytes(model.SerializeToString())
        return path

    return save


@pytest.mark.parametrize("place", ["initializer", "attribute", "subgraph", "function", "function's default", "sparse"])
def test_external_data_is_checked_wherever_the_tensor_stands(save, place):
    assert list(read_file(save(model_with(external("./data/w.bin"), place))).data) == ["data/w.bin"]
    with pytest.raises(InputError, match="leads out of its folder"):
        read_file(save(model_with(external("../secret.bin"), place)))


@pytest.mark.parametrize("location", ["{}/secret.bin", "data/../../secret.bin", "link.bin", "up/secret.bin", "..\\x"])
def test_no_spelling_of_a_path_leads_out_of_the_folder(save, tmp_path, location):
    with pytest.raises(InputError, match="leads out of its folder"):
        read_file(save(model_with(external(location.format(tmp_path)))))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (external("data/w.bin", "../secret.bin"), "does not name one file"),
        (external("*/_ORT_MEM_ADDR_/*"), "does not name one file"),
        (external(), "does not name one file"),
        (external("gone.bin"), "'gone.bin', which is not beside it"),
        (external("data"), "not beside it"),
        (external("data/w.bin", offset=8, length=16), "holds 16 bytes, but m.onnx needs at least 24"),
        (external("data/w.bin", offset=-1), "no valid offset"),
    ],
)
def test_unusable_external_data_is_named(save, tensor, message):
    with pytest.raises(InputError, match=message):
        read_file(save(model_with(tensor)))


def test_a_hub_cache_of_links_is_read_and_copied_whole(save, tmp_path):
    blob = save(model_with(external("m.onnx_data")))
    VALUES.tofile(blob.with_name("9f3a"))
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "m.onnx").symlink_to(blob)
    (snapshot / "m.onnx_data").symlink_to(blob.with_name("9f3a"))
    file = read_file(snapshot / "m.onnx")
    copy_file(file, copy := tmp_path / "copy" / "model.onnx")

    assert read_file(copy).graph.weight("w").tolist() == VALUES.tolist()
    assert [str(port) for port in file.inputs] == ["float32[batch, 4]"]
    assert read_file(copy).digest() == file.digest()
    (VALUES + 1).tofile(blob.with_name("9f3a"))
    assert read_file(copy).digest() != file.digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
        (b"\0\0\0\0ET12", "an ExecuTorch program"),
        (model_with(external("data/w.bin")).SerializeToString()[:60], "damaged or cut short"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_file(tmp_path / "m.onnx")


def calling_itself():
    call = helper.make_node("F", ["a"], ["b"], domain="own")
    return helper.make_function("own", "F", ["a"], ["b"], [call], [])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.graph.initializer[0].dims.append(10**12), "'w' does not fit its shape"),
        (lambda model: model.graph.initializer[0].ClearField("raw_data"), "'w' does not fit its shape"),
        (lambda model: model.graph.node[0].input.append("z"), "nothing gives the value 'z'"),
        (lambda model: model.graph.node[0].input.append("y"), "nodes depend on each other in a circle"),
        (lambda model: model.graph.node.add(op_type="Relu"), "a Relu node has no output"),
        (lambda model: model.functions.append(calling_itself()), "functions call each other in a circle"),
    ],
)
def test_a_file_that_parses_but_makes_no_sense_is_refused_at_once(save, spoil, message):
    model = model_with(helper.make_tensor("w", TensorProto.FLOAT, [4], VALUES.tobytes(), raw=True))
    spoil(model)
    with pytest.raises(InputError, match=message):
        read_file(save(model))
