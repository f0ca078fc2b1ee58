"""Models of the kinds that libraries ship get a verdict."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from workbench.cases.huggingface.experts import with_batched_experts


def experts():
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, moe_intermediate_size=32, num_attention_heads=2, num_key_value_heads=2)
    config = Qwen3MoeConfig(
        **sizes, vocab_size=64, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, use_cache=False
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")
    return model.eval(), (torch.randint(64, (1, 8)),)


class CachesATable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table, self.cache = nn.Linear(8, 8), nn.Parameter(torch.randn(8)), {}

    def forward(self, x):
        return self.linear(x + self.cache.setdefault("table", self.table.detach() * 2))


class RebuildsALayer(nn.Linear):
    def forward(self, x):
        layer = nn.Linear(8, 8)
        layer.weight, layer.bias = self.weight, self.bias
        return layer(x)


def test_random_weights_that_a_call_draws_and_discards_do_not_make_it_random(investigate):
    assert investigate(RebuildsALayer(8, 8), (torch.randn(4, 8),), "cpu,dtype=bfloat16", runs=1).verdict == "healthy"


def test_a_mixture_of_experts_is_judged_down_to_its_grouped_product(investigate, planted_device):
    backends = ["cpu,dtype=bfloat16", planted_device(dict(effect="scale", op="_grouped_mm"))]

    inv = investigate(*experts(), backends, runs=1, probes=["locate"])

    assert list(inv.verdicts.values()) == ["healthy", "faulty"]
    assert inv.culprit.op == "aten._grouped_mm.default"


def test_engines_that_export_get_experts_in_a_form_that_has_no_grouped_product():
    model, inputs = experts()

    batched, _ = with_batched_experts(model)

    assert "grouped_mm" not in str(torch.export.export(batched, inputs).graph)
    torch.testing.assert_close(batched(*inputs).logits, model(*inputs).logits)
    assert model.config._experts_implementation == "grouped_mm"


def test_a_table_that_was_cached_in_float32_is_cast_with_the_model(investigate):
    model, x = CachesATable(), torch.randn(4, 8)
    model(x)

    assert investigate(model, (x,), "cpu,dtype=bfloat16", runs=1).verdict == "healthy"
