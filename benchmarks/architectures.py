"""The models of the benchmark: real architectures with narrow random weights, pretrained ones, and awkward ones."""

import torch
from torch import nn
from torch.nn import functional as F

from workbench import Case
from workbench.cases.load import load_case

LIBRARIES = (
    "diffusers.models.autoencoders",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("qwen3_5", "siglip", "resnet", "llama")),
)


class Does(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def vae_decoder():
    whole = load_case("sd-vae", {"preset": "small", "size": 32})
    with torch.no_grad():
        latents = whole.model["latents"](whole.model["encoder"](*whole.inputs[0]))
    return Case(whole.model["decoder"], (latents,))


def qwen_tower():
    return load_case("qwen3.5-vision", {"preset": "small"})


def siglip_tower():
    """The architecture of SmolVLM's tower."""
    from transformers import SiglipVisionConfig, SiglipVisionModel

    sizes = dict(hidden_size=96, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4)
    model = SiglipVisionModel(SiglipVisionConfig(**sizes, image_size=80, patch_size=16, vision_use_head=False))
    return Case(Does(lambda m, x: m(x).last_hidden_state, model).eval(), (torch.randn(1, 3, 80, 80),))


def resnet():
    from transformers import ResNetConfig, ResNetModel

    model = ResNetModel(
        ResNetConfig(embedding_size=16, hidden_sizes=[16, 32, 48, 64], depths=[2] * 4, layer_type="basic")
    )
    for _ in range(20):  # real batch-norm statistics
        model(torch.randn(4, 3, 64, 64))
    return Case(Does(lambda m, x: m(x).last_hidden_state, model).eval(), (torch.randn(1, 3, 96, 96),))


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(
        hidden_size=64, intermediate_size=176, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2
    )
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=300, initializer_range=0.1))
    return Case(
        Does(lambda m, x: m(x, use_cache=False).logits, model).eval(), (torch.randint(300, (1, 37)),), freeze=True
    )


def text_encoder(name, part=lambda model: model):
    from transformers import AutoModel, AutoTokenizer

    texts = ["The ferry left at seven, an hour before the fog lifted.", "A short one."]
    tokens = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model = Does(lambda m, ids, mask: m(input_ids=ids, attention_mask=mask)[0], part(AutoModel.from_pretrained(name)))
    return Case(model.eval(), (tokens["input_ids"], tokens["attention_mask"]))


def _offset(layer, offset):
    nn.init.constant_(layer.bias, offset)
    return layer


def _near_tie():
    layer = nn.Linear(512, 2, bias=False)
    layer.weight.data[1] = layer.weight.data[0] * (1 + 2e-7 * torch.randn(512))
    return Case(Does(lambda m, x: m(x).argmax(-1), layer), (torch.randn(64, 512),))


def _routed(gate, first, second, x):
    weights, chosen = gate(x).softmax(-1).max(-1, keepdim=True)
    return torch.where(chosen == 0, first(x), second(x)) * weights


def _transformer_block():
    layer = nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True, norm_first=True)
    return Case(layer.eval(), (torch.randn(1, 48, 128),))


def _convolutions():
    stem = nn.Conv2d(3, 48, 3), nn.SiLU(), nn.Conv2d(48, 48, 3), nn.GroupNorm(4, 48), nn.Hardswish(), nn.AvgPool2d(2)
    head = nn.Conv2d(48, 16, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10), nn.Sigmoid()
    return Case(nn.Sequential(*stem, *head).eval(), (torch.randn(2, 3, 24, 24),))


REAL = {"vae": vae_decoder, "qwen": qwen_tower, "siglip": siglip_tower, "resnet": resnet, "llama": language_model}
PRETRAINED = {
    "minilm": lambda: text_encoder("sentence-transformers/all-MiniLM-L6-v2"),
    "t5": lambda: text_encoder("google-t5/t5-small", lambda model: model.encoder),
    "distilgpt2": lambda: load_case("distilbert/distilgpt2", {"length": 16}),
    "resnet-50": lambda: load_case("microsoft/resnet-50", {"size": 96}),
    "dinov2": lambda: load_case("facebook/dinov2-small", {"size": 112}),
    "smolvlm": lambda: load_case("smolvlm-vision", {"size": 64}),
}
AWKWARD = {
    "long sum": lambda: Case(Does(lambda x: x.cumsum(-1).sin()), (torch.rand(4, 8192) * 0.1,)),
    "large mean": lambda: Case(
        nn.Sequential(_offset(nn.Linear(32, 256), 1000), nn.LayerNorm(256)), (torch.randn(16, 32),)
    ),
    "near tie": _near_tie,
    "own nan": lambda: Case(Does(lambda x: (x * 2 + 1).log()), (torch.randn(8, 32),)),
    "all zero": lambda: Case(nn.Sequential(_offset(nn.Conv2d(3, 8, 3), -50), nn.ReLU()), (torch.randn(1, 3, 16, 16),)),
    "tiny signal": lambda: Case(Does(lambda m, x: m(x) * 1e-4, nn.Linear(64, 64)), (torch.randn(16, 64),)),
    "rounding": lambda: Case(Does(lambda m, x: (m(x) * 50).round(), nn.Linear(256, 256)), (torch.randn(256, 256),)),
    "experts": lambda: Case(
        Does(_routed, nn.Linear(32, 2), nn.Linear(32, 32), nn.Linear(32, 32)), (torch.randn(500, 32),)
    ),
    "sharp softmax": lambda: Case(
        Does(lambda m, x: (m(x) * 60).softmax(-1), nn.Linear(64, 64)), (torch.randn(32, 64),)
    ),
    "resize": lambda: Case(Does(lambda x: F.interpolate(x, (150, 150), mode="bilinear")), (torch.randn(1, 2, 97, 97),)),
    "block": _transformer_block,
    "convolutions": _convolutions,
    "lstm": lambda: Case(nn.LSTM(16, 32), (torch.randn(12, 2, 16),)),
}


def build(name):
    torch.manual_seed(0)
    return {**REAL, **PRETRAINED, **AWKWARD}[name]()
