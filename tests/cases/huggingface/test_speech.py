import numpy as np
import pytest
import soundfile
import torch
import transformers

import workbench as wb
from workbench.cases.load import load_case
from workbench.readers.audio import sample_speech
from workbench.readers.images import sample_photo
from workbench.results.errors import InputError


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Its window is one second."""
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **dict(d_model=16, vocab_size=20, max_source_positions=50, begin_suppress_tokens=None),
        **dict(pad_token_id=0, bos_token_id=1, eos_token_id=1, decoder_start_token_id=2),
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    extractor.save_pretrained(folder)
    return str(folder), model, extractor


@torch.no_grad()
def test_a_recogniser_hears_through_its_own_processor_and_says_what_its_window_drops(whisper, exported):
    folder, model, extractor = whisper
    features = extractor(soundfile.read(sample_speech())[0], sampling_rate=16000, return_tensors="pt").input_features

    case = load_case(folder, {"tokens": 4})

    assert torch.equal(case.inputs[0]["input_features"], features)
    torch.testing.assert_close(exported(case), model(features, decoder_input_ids=case.model["decoder"].tokens).logits)
    assert "synthetic voice" in case.notes[0] and "cut to its first 1 s" in case.notes[1]


def test_both_stages_reach_a_verdict(whisper):
    inv = wb.investigate(whisper[0], backend="cpu", runs=1, settings={"tokens": 4})

    assert (inv.verdict, list(inv.runs.stage.unique())) == ("healthy", ["encoder", "decoder"])


@torch.no_grad()
def test_a_model_of_waveforms_takes_a_sample_from_each_file(tmp_path, exported):
    config = transformers.Wav2Vec2Config(
        **dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2),
        **dict(conv_dim=(8,), conv_stride=(160,), conv_kernel=(400,), num_conv_pos_embedding_groups=2),
    )
    model = transformers.Wav2Vec2ForCTC(config).eval()
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"No preprocessor_config\.json"):
        load_case(str(tmp_path))
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    for name, frames in [("half.wav", 4000), ("click.wav", 8)]:
        soundfile.write(tmp_path / name, np.sin(np.arange(frames)), 8000)
    np.save(tmp_path / "own.npy", np.ones(800, np.float32))

    case = load_case(str(tmp_path), {"seconds": 2}, [tmp_path / "half.wav", sample_speech()])

    assert [sample["input_values"].shape for sample in case.inputs] == [(1, 8000), (1, 32000)]
    torch.testing.assert_close(exported(case), model(**case.inputs[0]).logits)
    assert load_case(str(tmp_path), {}, [tmp_path / "own.npy"]).inputs[0]["input_values"].shape == (1, 800)
    with pytest.raises(InputError, match=r"click\.wav lasts 0\.001 seconds"):
        load_case(str(tmp_path), {}, [tmp_path / "click.wav"])
    with pytest.raises(InputError, match="is an image, but the model takes audio"):
        load_case(str(tmp_path), {}, [sample_photo()])
