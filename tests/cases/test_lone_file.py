import json

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser
from tokenizers import Tokenizer, models, pre_tokenizers

from workbench.cases.file_decoding import CacheLoop
from workbench.cases.load import load_case
from workbench.readers.images import sample_photo
from workbench.results.errors import InputError

DECODER = (
    "int64[batch, n] input_ids, int64[batch, total] attention_mask, int64[batch, n] position_ids, "
    'float[batch, 2, past, 4] "past_key_values.0.value", float[batch, 2, past, 4] "past_key_values.0.key"'
)


def save(folder, inputs, outputs="float y", nodes="y = Identity(table)"):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => ({outputs}) {{ {nodes} }}')
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((4, 3), np.float32), "table"))
    (folder / "onnx").mkdir(exist_ok=True)
    onnx.save(model, folder / "onnx/m.onnx")
    return folder / "onnx/m.onnx"


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate("?abcd")}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=128)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("length", "ids", "mask"), [("n", [2, 1, 3], [1, 1, 1]), (4, [2, 1, 3, 0], [1, 1, 1, 0]), (2, [2, 1], [1, 1])]
)
def test_a_prompt_is_read_by_the_tokenizer_that_lies_beside_the_file(tmp_path, length, ids, mask):
    save_tokenizer(tmp_path)
    inputs = f"int32[1, {length}] attention_mask, int32[1, {length}] input_ids, float[1, {length}] other"
    (sample,) = load_case(save(tmp_path, inputs), {"prompt": "b a c"}).inputs

    assert [tensor.tolist() for tensor in sample[:2]] == [[mask], [ids]]
    assert (sample[1].dtype, sample[2].shape) == (torch.int32, (1, len(ids)))


def test_a_prompt_needs_the_files_own_tokenizer(tmp_path):
    path = save(tmp_path, "int64[1, n] ids", nodes="y = Gather(table, ids)")
    with pytest.raises(InputError, match=r"No tokenizer\.json lies beside m\.onnx"):
        load_case(path, {"prompt": "a"})
    save_tokenizer(tmp_path)
    with pytest.raises(InputError, match="Put the model's own beside it"):
        load_case(path, {"prompt": "d"})


def test_a_picture_is_prepared_by_the_processor_or_else_fitted_to_a_usual_size(tmp_path):
    path = save(tmp_path, "float[batch, channels, height, width] x")
    assert load_case(path, {}, [sample_photo()]).inputs[0][0].shape == (1, 3, 224, 224)

    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 20, "width": 24}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    ((pixels,),) = load_case(path, {}, [sample_photo()]).inputs
    assert pixels.shape == (1, 3, 20, 24)
    assert pixels.min() < -0.5


def test_the_next_step_gets_the_likeliest_token_and_each_part_of_the_cache_by_its_name(tmp_path):
    outputs = ["logits", '"present.0.key"', '"present.0.value"']
    nodes = " ".join(f"{name} = Identity(table)" for name in outputs)
    case = load_case(save(tmp_path, DECODER, ", ".join(f"float {name}" for name in outputs), nodes))
    keys, values = torch.zeros(1, 2, 16, 4), torch.ones(1, 2, 16, 4)
    logits = torch.eye(16)[None]
    ids, mask, positions, *cache = CacheLoop.of(case.file).next_inputs(case.inputs[0], (logits, keys, values))

    assert (ids.tolist(), mask.tolist(), positions.tolist()) == ([[15]], [[1] * 17], [[16]])
    assert torch.equal(torch.stack(cache), torch.stack([values, keys]))


def test_decode_is_refused_for_a_file_whose_cache_does_not_come_out(tmp_path):
    with pytest.raises(InputError, match=r"No output of m\.onnx is named like its input past_key_values\.0\.value"):
        load_case(save(tmp_path, DECODER), {"decode": 2})
