import json
import sys

import cloudpickle
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.utils.import_utils import TIMM_IMPORT_ERROR

from workbench.cases.huggingface.pretrained import normalisation
from workbench.cases.huggingface.vision import SMOLVLM
from workbench.cases.load import load_case, parameters
from workbench.readers.images import sample_photo
from workbench.results.errors import InputError, UnavailableError

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_VISION = {**TINY, "image_size": 16, "patch_size": 8}


@torch.no_grad()
def test_smolvlms_wrapper_equals_the_real_tower_and_exports_without_bucketize(run):
    case = load_case("smolvlm-vision")
    (image,) = case.inputs[0]
    real = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM).model.vision_model.float()

    assert image.shape == (1, 3, 256, 256)
    assert torch.equal(run(case), real(image).last_hidden_state)
    del case.model["tower"].encoder.layers[1:]
    assert "bucketize" not in str(torch.export.export(case.model["tower"], (image,)).graph)


def test_smolvlms_random_tower_has_the_architecture_of_the_real_one(run):
    real, random = (load_case("smolvlm-vision", {"size": 64, **more}) for more in ({}, {"checkpoint": "random"}))
    assert not torch.equal(run(random), run(real))

    random.model["tower"].load_state_dict(real.model["tower"].state_dict())

    assert torch.equal(run(random), run(real))
    assert "at commit" in real.notes[0] and random.notes[0].startswith("The weights are random")


@torch.no_grad()
def test_the_tower_of_a_vision_language_model_is_found(tmp_path, run):
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TINY, vision_config=TINY_VISION)).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [1, 0, 0], "image_std": [1, 2, 4]}')
    Image.new("RGB", (5, 5), "white").save(tmp_path / "white.png")

    case = load_case(str(tmp_path), {}, [tmp_path / "white.png"])

    assert case.inputs[0][0][0, :, 0, 0].tolist() == [0, 0.5, 0.25]
    assert torch.equal(run(case), model.vision_model(*case.inputs[0]).last_hidden_state)
    assert case.name == tmp_path.name
    with pytest.raises(InputError, match="doesn't match model"):
        load_case(str(tmp_path), {"size": 32})


@torch.no_grad()
def test_a_classifier_gives_its_logits_and_missing_weights_are_not_made_up(tmp_path, run):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VISION)).eval()
    model.save_pretrained(tmp_path)
    case = load_case(str(tmp_path))
    assert torch.equal(run(case), model(*case.inputs[0]).logits)

    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    del weights["classifier.bias"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks 1 weights, such as classifier\.bias"):
        load_case(str(tmp_path))


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="never run"):
        load_case(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@torch.no_grad()
def test_a_language_model_is_prefilled_at_the_given_length(tmp_path, run):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, vocab_size=50, max_position_embeddings=64))
    model.eval().save_pretrained(tmp_path)
    (tmp_path / "ids.txt").write_text("3 1 50")

    case = load_case(str(tmp_path), {"length": 40})

    assert run(case).shape == (1, 40, 50)
    assert torch.equal(run(case), model(*case.inputs[0]).logits)
    assert parameters(str(tmp_path))["length"] == 32
    with pytest.raises(InputError, match="from 1 to 64"):
        load_case(str(tmp_path), {"length": 65})
    with pytest.raises(InputError, match="from 0 to 49"):
        load_case(str(tmp_path), {}, [tmp_path / "ids.txt"])


def test_qwens_default_shapes_are_those_of_the_public_report(run):
    case = load_case("qwen3.5-vision", {"depth": 1})
    pixel_values, grid = case.inputs[0]

    assert (pixel_values.shape, grid.tolist()) == ((556, 1536), [[1, 10, 28], [1, 6, 46]])
    assert (run(case).shape, run(case).dtype) == ((556, 1024), torch.float32)
    assert case.freeze and case.notes[0].startswith("The weights are random")
    assert len(load_case("qwen3.5-vision", {"width": 16}).model["tower"].blocks) == 24


def test_qwens_settings_change_what_they_name(run):
    def load(**settings):
        return load_case("qwen3.5-vision", {"preset": "small", **settings})

    def operators(case):
        with torch.profiler.profile() as profile:
            cloudpickle.loads(cloudpickle.dumps(case.model["tower"]))(*case.inputs[0])
        return " ".join(event.name for event in profile.events())

    usual, eager, several = load(depth=1), load(depth=1, attention="eager"), load(samples=3, length=24)

    assert ["scaled_dot_product" in operators(case) for case in (usual, eager)] == [True, False]
    torch.testing.assert_close(run(eager), run(usual))
    assert torch.equal(run(load(depth=1)), run(usual)) and not torch.equal(run(load(depth=1, seed=1)), run(usual))
    assert [grid.tolist() for _, grid in several.inputs] == [[[1, 4, 6]]] * 3
    assert len({values.sum().item() for values, _ in several.inputs}) == 3
    with pytest.raises(InputError, match="height=3 must be a multiple of 2"):
        load(grid=[[1, 3, 4]])


def test_qwens_patches_are_those_of_its_own_image_processor(tmp_path):
    photo = Image.open(sample_photo()).resize((96, 64))
    photo.save(tmp_path / "photo.png")
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=16, do_resize=False, image_mean=0.5, image_std=0.5)

    case = load_case("qwen3.5-vision", {"preset": "small", "grid": [[1, 4, 6]]}, [tmp_path / "photo.png"])

    torch.testing.assert_close(case.inputs[0][0], processor(photo, return_tensors="pt")["pixel_values"])


@torch.no_grad()
def test_qwens_tower_is_loaded_from_a_sharded_checkpoint(tmp_path, run):
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    text = {**TINY, "vocab_size": 50, "num_key_value_heads": 2, "layer_types": ["full_attention"]}
    config = transformers.Qwen3_5Config(vision_config=vision, text_config=text)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path, max_shard_size="200KB")

    by_catalogue = load_case("qwen3.5-vision", {"checkpoint": str(tmp_path), "length": 16})
    by_folder = load_case(str(tmp_path), {"size": 64})

    wanted = model.model.visual(*by_catalogue.inputs[0]).last_hidden_state
    assert torch.equal(run(by_catalogue), wanted) and torch.equal(run(by_folder), wanted)
    assert not any("random" in note for note in by_catalogue.notes)


def test_a_processors_mean_is_read_as_numbers_or_refused(tmp_path):
    file = tmp_path / "preprocessor_config.json"
    file.write_text('{"image_mean": 0, "image_std": ["0.25", 0.5, 1]}')
    assert normalisation(str(tmp_path)) == ([0.0], [0.25, 0.5, 1.0], ())
    file.write_text('{"image_mean": [null, 0.5, 0.5]}')
    with pytest.raises(InputError, match=r"image_mean=.* is not numbers"):
        normalisation(str(tmp_path))


@torch.no_grad()
def test_a_detector_sees_through_its_own_processor_and_gives_its_boxes_too(tmp_path, exported):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    layers = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, d_model=16, **layers))
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 32})
    model.eval().save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    wide = Image.open(sample_photo()).crop((0, 0, 300, 200))
    wide.save(tmp_path / "wide.png")

    case = load_case(str(tmp_path), {}, [tmp_path / "wide.png"])

    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)  # as a user loads it
    own = model(**processor(wide, return_tensors="pt"))
    assert case.inputs[0][0].shape == (1, 3, 16, 24)
    torch.testing.assert_close(exported(case), {"logits": own.logits, "pred_boxes": own.pred_boxes})


@pytest.mark.parametrize("config", [{"model_type": "detr", "backbone": "resnet18"}, {"pretrained_cfg": {}}])
def test_without_timm_the_error_has_a_command_that_keeps_torch(tmp_path, monkeypatch, config):
    if "pretrained_cfg" in config:
        monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setitem(transformers.utils.import_utils.BACKENDS_MAPPING, "timm", (lambda: False, TIMM_IMPORT_ERROR))
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(UnavailableError, match=r"Run: pip install timm torch==2\.\d+\.\d+$"):
        load_case(str(tmp_path))


@torch.no_grad()
def test_a_model_that_reads_a_picture_aloud_runs_its_decoder_after_its_tower(tmp_path, exported):
    reader = transformers.TrOCRConfig(vocab_size=20, d_model=8, decoder_layers=1, decoder_attention_heads=2)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**TINY_VISION), reader, decoder_start_token_id=2, pad_token_id=1
    )
    model = transformers.VisionEncoderDecoderModel(config).eval()
    model.save_pretrained(tmp_path)

    case = load_case(str(tmp_path), {"tokens": 3})

    own = model(**case.inputs[0], decoder_input_ids=case.model["decoder"].tokens)
    assert list(case.model) == ["tower", "decoder"]
    torch.testing.assert_close(exported(case), own.logits)


@torch.no_grad()
def test_a_backbone_of_timms_is_loaded_by_timm(tmp_path, run):
    config = transformers.DetrConfig(backbone="resnet10t", d_model=16, encoder_layers=1, decoder_layers=1)
    model = transformers.DetrModel(config).eval()
    model.save_pretrained(tmp_path)

    case = load_case(str(tmp_path), {"size": 32})

    torch.testing.assert_close(run(case), model(*case.inputs[0]).last_hidden_state)
