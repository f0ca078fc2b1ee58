import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import workbench as wb
from workbench.cases.load import load_case
from workbench.graph.flat import Flat
from workbench.results.errors import InputError

WORDS = [f"w{number}" for number in range(48)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=48, max_position_embeddings=40, initializer_range=0.3)
    model, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, str(folder)


def test_a_short_prompt_is_used_as_it_is(llama):
    assert load_case(llama[1], {"prompt": "w5 w7 w9"}).inputs[0][0].tolist() == [[5, 7, 9]]
    assert load_case(llama[1], {"prompt": "w5 w7 w9", "length": 2}).inputs[0][0].tolist() == [[5, 7]]


def test_more_steps_than_the_model_has_positions_are_refused(llama):
    with pytest.raises(InputError, match="32 tokens and decode=9 need more than the 40 positions"):
        load_case(llama[1], {"decode": 9})


def test_an_export_of_transformers_wrapper_writes_to_its_buffers(llama):
    case = load_case(llama[1], {"prompt": "w5 w7 w9", "decode": 1})
    model, sample = case.model["decode"], case.inputs[0]
    with torch.no_grad():
        program = torch.export.export(Flat(model, ((), sample)), tuple(sample.values())).run_decompositions({})

    assert "model.key_cache_0" in program.graph_signature.buffers_to_mutate.values()
    assert model.static_cache.layers[0].keys is model.key_cache_0


def test_both_sides_decode_the_references_tokens_and_a_fault_is_found_at_its_step(llama, investigate, planted_device):
    model, folder = llama
    device = planted_device(dict(effect="roll", op="silu", when="call.number == 3"))
    inv = investigate(folder, backend=device, settings={"prompt": "w5 w7 w9", "decode": 4}, runs=1, probes=[])

    tokens = [5, 7, 9]
    for _ in range(5):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    steps = inv.table("by-step")
    assert steps.reference_picks.tolist() == [WORDS[token] for token in tokens[3:]]
    # The model has one layer, so its MLP reaches no cache, and the step after the fault is sound again.
    assert steps.status.tolist() == ["ok", "ok", "ok", "wrong", "ok"]
    assert (inv.findings[0].sample, steps.step[steps.differs].tolist()) == (3, [3])
    assert "first at step 3" in inv.hypotheses[0].evidence and "more than rounding" in inv.hypotheses[0].evidence
    marks = {line.get_label(): line.get_xdata().tolist() for line in wb.plots.error_by_step(inv).axes[0].lines}
    assert (marks["wrong"], marks["another token"]) == ([3], [3])
