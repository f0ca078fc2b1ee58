import json

import numpy as np
import pytest
import torch
import transformers

from workbench.cases.huggingface.pretrained import load_transformer
from workbench.cases.load import load_case, parameters
from workbench.readers.audio import sample_speech
from workbench.results.errors import InputError

BERT = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=20)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, words):
    folder = tmp_path_factory.mktemp("bert")
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**BERT, max_position_embeddings=12))
    model.eval().save_pretrained(folder)
    words().save_pretrained(folder)
    return str(folder), model


@torch.no_grad()
def test_a_short_prompt_is_used_as_it_is(classifier, exported):
    folder, model = classifier

    case = load_case(folder, {"prompt": "the boat"})

    assert case.inputs[0]["input_ids"].tolist() == [[2, 4, 5, 1]]
    torch.testing.assert_close(exported(case), model(torch.tensor([[2, 4, 5, 1]])).logits)
    assert (case.task, case.notes) == ("classification", ("The prompt is your text of 4 tokens.",))
    assert parameters(folder)["prompt"] is None


def test_length_pads_under_a_mask_and_a_prompt_that_is_cut_says_so(classifier):
    padded = load_case(classifier[0], {"prompt": "boat", "length": 5})
    cut = load_case(classifier[0], {"prompt": "boat " * 30})

    assert padded.inputs[0]["attention_mask"].tolist() == [[1, 1, 1, 0, 0]]
    assert cut.inputs[0]["input_ids"].tolist() == [[2, *[5] * 10, 1]]
    assert cut.notes == ("The prompt is your text of 32 tokens, cut to 12.",)


def test_token_ids_come_from_files_alone_or_by_name(classifier, tmp_path):
    (tmp_path / "ids.txt").write_text("2 6 1")
    np.savez(tmp_path / "both.npz", attention_mask=[[1, 0]], input_ids=[[6, 0]])

    alone, both = (load_case(classifier[0], {}, [tmp_path / name]).inputs[0] for name in ("ids.txt", "both.npz"))

    assert {name: value.tolist() for name, value in alone.items()} == {"input_ids": [[2, 6, 1]]}
    assert (both["input_ids"].tolist(), both["attention_mask"].tolist()) == ([[6, 0]], [[1, 0]])


@pytest.mark.parametrize(
    ("settings", "content", "message"),
    [
        ({"prompt": " "}, None, "The prompt is empty"),
        ({"length": 13}, None, "from 3 to 12"),
        ({}, "2 20 1", "from 0 to 19"),
        ({}, "4 " * 13, "has 13 tokens, but .* takes 12"),
        ({"prompt": "boat"}, "2 5 1", "Leave out one or the other"),
    ],
)
def test_text_that_cannot_be_used_is_refused(classifier, tmp_path, settings, content, message):
    (tmp_path / "ids.txt").write_text(content or "")
    with pytest.raises(InputError, match=message):
        load_case(classifier[0], settings, [tmp_path / "ids.txt"] if content else [])


def test_audio_is_refused_for_a_model_of_text(classifier):
    with pytest.raises(InputError, match="is audio, but the model takes token ids"):
        load_case(classifier[0], {}, [sample_speech()])


@torch.no_grad()
def test_a_sentence_encoder_runs_without_the_head_that_its_configuration_names(tmp_path, run):
    model = transformers.BertModel(transformers.BertConfig(**BERT), add_pooling_layer=False).eval()
    model.save_pretrained(tmp_path)
    assert load_case(str(tmp_path)).task == "embedding"  # It needs no pooler.
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForMaskedLM"))
    with pytest.raises(InputError, match=r"lacks \d weights, such as cls"):
        load_case(str(tmp_path))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text("{}")

    case = load_case(str(tmp_path))

    assert torch.equal(run(case), model(**case.inputs[0]).last_hidden_state)
    assert case.notes[0] == "No tokenizer was found, so the input is 32 random tokens."
    with pytest.raises(InputError, match="No tokenizer of"):
        load_case(str(tmp_path), {"prompt": "boat"})


@pytest.mark.parametrize("length", [None, 8])
@torch.no_grad()
def test_an_encoder_and_its_decoder_give_the_whole_models_logits(tmp_path, words, exported, length):
    sizes = dict(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, vocab_size=20)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    words().save_pretrained(tmp_path)

    case = load_case(str(tmp_path), {"prompt": "the boat", "length": length, "tokens": 5})

    ids, tokens = torch.tensor([[2, 4, 5, 1]]), case.model["decoder"].tokens
    assert torch.equal(tokens, model.generate(ids, max_new_tokens=4))
    torch.testing.assert_close(exported(case), model(ids, decoder_input_ids=tokens).logits)
    assert not any("encoder.block" in name for name, _ in case.model["decoder"].named_parameters())
    assert (list(case.model), case.task) == (["encoder", "decoder"], "language")


def test_a_model_of_another_kind_is_refused_by_its_class(tmp_path):
    transformers.PatchTSTConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"is a PatchTSTModel, whose inputs.*FILE\.py:FUNC"):
        load_case(str(tmp_path))


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_kernel_that_the_configuration_names_is_not_fetched(tmp_path, key):
    transformers.BertModel(transformers.BertConfig(**BERT)).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), key: "someone/kernel"}))

    assert load_case(str(tmp_path)).model["model"].model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("key", ["experts_implementation", "_experts_implementation"])
def test_a_kernel_for_experts_that_the_configuration_names_is_not_fetched(tmp_path, key):
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
    transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=32, **sizes)).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), key: "sonicmoe"}))

    assert load_transformer(str(tmp_path), None).config._experts_implementation in ("auto", "grouped_mm")
