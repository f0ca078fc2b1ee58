import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from workbench.cases.load import load_case
from workbench.readers.images import sample_photo
from workbench.results.errors import InputError

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**TINY, "vocab_size": 80, "num_key_value_heads": 2, "pad_token_id": 0}
VISION = {**TINY, "image_size": 32, "patch_size": 8}
SQUARE = dict(size={"shortest_edge": 32}, crop_size=32)
CHAT = "the {{ image_token }} {{ messages[0].content[1].text }}"


def llava(words):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=7,
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(**SQUARE),
        words(image_token="<image>"),
        patch_size=8,
        chat_template=CHAT,
    )
    return transformers.LlavaForConditionalGeneration(config).eval(), processor


def smolvlm(words):
    config = transformers.Idefics3Config(vision_config=VISION, text_config=TEXT, image_token_id=7, scale_factor=2)
    pictures = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(pictures, words(image_token="<image>"), 4, chat_template=CHAT)
    return transformers.Idefics3ForConditionalGeneration(config).eval(), processor


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("build", [llava, smolvlm])
@torch.no_grad()
def test_the_tower_and_then_the_language_model_give_the_whole_models_logits(tmp_path, words, exported, build):
    model, processor = build(words)
    processor.image_processor.do_image_splitting = build is smolvlm

    case = load_case(save(tmp_path, model, processor), {"prompt": "boat left"})

    processor = transformers.AutoProcessor.from_pretrained(tmp_path)  # as a user loads it
    processor.image_processor.do_image_splitting = False
    own = processor(text="the <image> boat left", images=Image.open(sample_photo()), return_tensors="pt")
    torch.testing.assert_close(exported(case), model(**own).logits)
    assert (list(case.model), case.task, case.freeze) == (["tower", "language"], "language", False)
    program = torch.export.export(case.model["language"], case.model["tower"](**case.inputs[0]))
    assert "_is_all_true" not in str(program.graph)  # ONNX has no such operator.
    assert any("tiling is off" in note for note in case.notes) == (build is smolvlm)


def test_a_smaller_picture_takes_fewer_tokens_and_the_tower_can_run_alone(tmp_path, words, run):
    folder = save(tmp_path, *smolvlm(words))
    np.save(tmp_path / "pixels.npy", np.zeros((1, 3, 32, 32), np.float32))

    small, usual = load_case(folder, {"size": 16}), load_case(folder)

    assert run(usual).shape[1] - run(small).shape[1] == 3
    for alone in (load_case(folder, {"part": "tower"}), load_case(folder, {}, [tmp_path / "pixels.npy"])):
        assert run(alone).shape == (1, 16, 16) and alone.notes[-1].startswith("Only the vision tower runs, since")
    with pytest.raises(InputError, match=r"Only the tower of .* can run, since part=tower"):
        load_case(folder, {"part": "tower", "prompt": "boat"})


@torch.no_grad()
def test_a_tower_of_packed_patches_passes_on_all_its_features(tmp_path, words, run):
    vision = dict(depth=2, hidden_size=32, intermediate_size=16, num_heads=2, out_hidden_size=16)
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen3VLConfig(
        vision_config={**vision, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        text_config={**TEXT, "head_dim": 8, "rope_parameters": rotary},
        image_token_id=7,
    )
    model = transformers.Qwen3VLForConditionalGeneration(config).eval()
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=16, do_resize=False)
    folder = save(tmp_path, model, pictures, words(image_token="<image>"))
    Image.open(sample_photo()).resize((64, 64)).save(tmp_path / "photo.png")

    case = load_case(folder, {"size": 64, "prompt": "the <image> boat"}, [tmp_path / "photo.png"])

    ids = torch.tensor([[2, 4, 7, 7, 7, 7, 5, 1]])
    seen = pictures(Image.open(tmp_path / "photo.png"), return_tensors="pt")
    torch.testing.assert_close(run(case), model(ids, **seen, mm_token_type_ids=(ids == 7).long()).logits)
    assert case.freeze and list(case.inputs[0]) == ["pixel_values"]  # The grid is worked out before an export.


@torch.no_grad()
def test_a_model_that_scores_a_text_against_a_picture_runs_whole_once_it_has_a_prompt(tmp_path, words, run):
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION)).eval()
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessorPil(**SQUARE), words())
    folder = save(tmp_path, model, processor)

    case = load_case(folder, {"prompt": "the boat"})

    processor = transformers.AutoProcessor.from_pretrained(folder)  # as a user loads it
    own = model(**processor(text=["the boat"], images=Image.open(sample_photo()), return_tensors="pt"))
    torch.testing.assert_close(run(case)["logits_per_image"], own.logits_per_image)
    assert list(load_case(folder).model) == ["tower"]
