"""Every causal language model of transformers, with two narrow layers, and a spread of timm's. Weights are random."""

import copy
import importlib.util

import torch

# By the names that configurations give them. Sizes that are not listed stay as they are, such as a scan's chunk.
_SIZES = {
    64: "hidden_size d_model n_embd n_embed emb_dim embedding_size word_embed_proj_dim embedding_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size hidden_size_global",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner n_inner ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank index_head_dim",
    16: "head_dim qk_head_dim v_head_dim kv_channels d_head dim_head linear_key_head_dim linear_value_head_dim "
    "rotary_dim hidden_size_per_layer_input global_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads linear_num_key_heads linear_num_value_heads index_n_heads swa_num_attention_heads "
    "swa_num_key_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
    256: "vocab_size vocab_size_per_layer_input",
}
_NARROW = {name: size for size, names in _SIZES.items() for name in names.split()}
# Sizes that must fit each other in one architecture.
_MAMBA = dict(mamba_n_heads=8, mamba_d_head=16, mamba_d_state=16)
_HYBRID = ["linear_attention", "full_attention"]
_OWN = {
    "bailing_hybrid": dict(num_expert_group=1, linear_num_heads=4, linear_head_dim=16, head_dim=8),
    "bamba": dict(_MAMBA, attn_layer_indices=[1]),
    "dbrx": dict(attn_config=dict(kv_n_heads=4, rope_theta=1e4, clip_qkv=8.0)),
    "deepseek_v2": dict(num_experts_per_tok=2, head_dim=8),
    "dory": dict(num_hidden_layers=3, n_input_layers=1, n_recurrent_layers=1, n_output_layers=1, layer_types=None),
    "dots1": dict(n_routed_experts=8, n_shared_experts=1, num_experts_per_tok=2),
    "granitemoehybrid": dict(_MAMBA, layer_types=_HYBRID),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "mamba2": dict(num_heads=8),
    "mimo_v2_flash": dict(num_key_value_heads=2, head_dim=24),
    "nemotron": dict(num_key_value_heads=4),
    "reformer": dict(is_decoder=True, axial_pos_embds=False, attn_layers=["local", "local"]),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(layers_block_type=["hybrid", "hybrid"], attention_head_dim=32, attention_hidden_size=128),
    "zamba2": dict(mamba_headdim=16, attention_head_dim=32, attention_hidden_size=128, hybrid_layer_ids=[1]),
    **{kind: dict(head_dim=8) for kind in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    **{kind: dict(head_dim=16) for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}
_TOKENS = 12
_MOST_PARAMETERS = 60_000_000

TIMM = (
    "cait_xxs24_224", "coat_lite_tiny", "convit_tiny", "convmixer_768_32", "convnext_atto", "convnextv2_atto",
    "crossvit_tiny_240", "davit_tiny", "densenet121", "edgenext_xx_small", "efficientformerv2_s0", "efficientnet_b0",
    "efficientvit_b0", "efficientvit_m0", "eva02_tiny_patch14_224", "fastvit_t8", "focalnet_tiny_srf",
    "gcvit_xxtiny", "ghostnet_050", "hiera_tiny_224", "lambda_resnet26t", "levit_128s", "mambaout_femto",
    "maxvit_pico_rw_256", "mixer_s32_224", "mobilenetv3_small_050", "mobilenetv4_conv_small", "mobilevit_xxs",
    "nf_regnet_b0", "poolformer_s12", "pvt_v2_b0", "regnety_002", "repvit_m0_9", "resnest14d", "resnet18",
    "sequencer2d_s", "swin_tiny_patch4_window7_224", "swinv2_cr_tiny_224", "tinynet_e", "vit_tiny_patch16_224",
    "xcit_nano_12_p16_224",
)  # fmt: skip


def names():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    yield from (f"transformers/{kind}" for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if importlib.util.find_spec("timm"):
        yield from (f"timm/{name}" for name in TIMM)


def build(name):
    torch.manual_seed(0)
    library, _, kind = name.partition("/")
    return _language_model(kind) if library == "transformers" else _image_model(kind)


def run_on_cpu(model, inputs, dtype):
    """Raises unless plain torch runs it, in this dtype if one is given, to a finite output."""
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    model = copy.deepcopy(model)  # A call may leave a cache in it.
    if dtype:
        model.to(getattr(torch, dtype))
        args = [tensor.to(getattr(torch, dtype)) for tensor in args]
    with torch.no_grad():
        if not model(*args, **kwargs)[0].isfinite().all():
            raise ValueError("its output is not finite")


def _language_model(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = AutoConfig.for_model(kind)
    config = type(usual)(**_narrowed(usual.to_dict(), _OWN.get(kind, {})))
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in AutoModelForCausalLM.from_config(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model.eval(), {"input_ids": torch.randint(3, 200, (1, _TOKENS)), "use_cache": False}


def _narrowed(settings, own):
    depth = next((settings[name] for name in ("num_hidden_layers", "num_layers") if settings.get(name)), None)
    narrow = {}
    for name, value in settings.items():
        if name in own:
            value = own[name]
        elif name == "per_layer_config":
            continue
        elif isinstance(value, dict) and name.endswith("config"):
            value = _narrowed(value, own)
        elif name in _NARROW and type(value) is int:
            value = min(value, _NARROW[name]) if value > 0 else value
        elif name in _NARROW and isinstance(value, list):
            value = [_NARROW[name]] * 2
        elif isinstance(value, list) and len(value) == depth:
            # One layer of each of the first two kinds, so that a hybrid stays one.
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value > 200:
            value = 200 + value % 50
        narrow[name] = value
    return narrow


def _image_model(name):
    import timm

    model = timm.create_model(name, num_classes=64)
    config = model.pretrained_cfg
    shape = config["input_size"] if config.get("fixed_input_size") else (3, 64, 64)
    with torch.no_grad():  # Real statistics for its batch norms, and no branch that starts out scaled by zero.
        for module in model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.momentum = None
                module.weight.clamp_(min=0.2)
        for parameter in model.parameters():
            if parameter.dim() > 1 and not parameter.any():
                parameter.normal_(std=0.02)
        model.train()(torch.randn(4, *shape))
    return model.eval(), (torch.randn(1, *shape),)
