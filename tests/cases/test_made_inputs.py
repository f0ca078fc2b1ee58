import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from workbench.cases.load import load_case
from workbench.results.errors import InputError


def made_for(folder, inputs, nodes="y = Identity(table)"):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => (float y) {{ {nodes} }}')
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((7, 300), np.float32), "table"))
    onnx.save(model, folder / "m.onnx")
    case = load_case(str(folder / "m.onnx"))
    return dict(zip((port.name for port in case.file.inputs), case.inputs[0], strict=True))


def test_indices_stay_within_the_table_that_they_reach(tmp_path):
    nodes = "flat = Flatten(rows) x = Gather(table, flat) y = Gather<axis=1>(table, columns)"
    made = made_for(tmp_path, "int64[4, 50] rows, int32[200] columns", nodes)

    assert made["rows"].unique().tolist() == list(range(7))
    assert 7 < made["columns"].max() < 300


def test_a_decoder_gets_an_empty_cache_and_a_mask_of_ones_over_its_tokens(tmp_path):
    made = made_for(
        tmp_path,
        'int64[batch, tokens] input_ids, int64[batch, "past_sequence_length + 1"] attention_mask, '
        "int64[batch, tokens] position_ids, float[batch, 2, past_sequence_length, 8] past_key, "
        "bool[1] use_cache_branch",
    )

    assert made["attention_mask"].tolist() == [[1] * 16]
    assert made["position_ids"].tolist() == [list(range(16))]
    assert (made["past_key"].shape, made["use_cache_branch"].item()) == ((1, 2, 0, 8), False)


def test_lengths_settings_channels_and_derived_sizes_fit(tmp_path):
    made = made_for(
        tmp_path,
        'int64[batch, n] input, int64[batch] input_lengths, float[3] scales, int64[1, "2*n + 1"] pairs, '
        "float[batch, num_channels, height, width] image",
    )

    assert made["input_lengths"].tolist() == [made["input"].shape[1]]
    assert made["scales"].min() > 0
    assert (made["pairs"].shape, made["image"].shape) == ((1, 33), (1, 3, 64, 64))


def test_a_huge_declared_input_is_refused_and_not_made(tmp_path):
    with pytest.raises(InputError, match="too large"):
        made_for(tmp_path, "float[1000000, 1000000] x")
