"""Loads a checkpoint whose backbone is one of timm's ResNets, such as DETR's, into transformers' own ResNet.

The two compute the same, under other names. timm would bring torchvision, which is built for one release of torch.
"""

from __future__ import annotations

from typing import Any

# The kind of block and the blocks in each stage, from table 1 of He et al. (2015).
_SHAPES = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
_WIDTHS = {"basic": [64, 128, 256, 512], "bottleneck": [256, 512, 1024, 2048]}
_WHOLE_STRIDE = 32  # A smaller stride asks for dilated convolutions, which transformers' ResNet lacks.


def without_timm(transformers: Any, config: Any) -> dict[str, str] | None:
    """Change the configuration's backbone, and return the renaming of its weights. None if that is not called for."""
    backbone: Any = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone" or transformers.utils.is_timm_available():
        return None
    if backbone.backbone not in _SHAPES or backbone.output_stride not in (None, _WHOLE_STRIDE):
        return None
    block, depths = _SHAPES[backbone.backbone]
    config.backbone_config = transformers.ResNetConfig(
        num_channels=backbone.num_channels,
        layer_type=block,
        depths=depths,
        hidden_sizes=_WIDTHS[block],
        out_indices=list(backbone.out_indices),
    )
    names = {r"\.model\.conv1\.": ".model.embedder.embedder.convolution."}
    names[r"\.model\.bn1\."] = ".model.embedder.embedder.normalization."
    layers = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for index in range(3):
        layers[f"conv{index + 1}"] = f"layer.{index}.convolution"
        layers[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage in range(len(depths)):
        for old, new in layers.items():
            names[rf"\.model\.layer{stage + 1}\.(\d+)\.{old}\."] = rf".model.encoder.stages.{stage}.layers.\1.{new}."
    return names
