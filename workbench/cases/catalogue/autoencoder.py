"""Diffusers autoencoders in stages: encoder, seeded sampling of the latents, decoder."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from workbench.cases.case import FEEDS, Case
from workbench.cases.catalogue.stand_in import RANDOM, DefaultCheckpoint, build_or_stand_in
from workbench.cases.huggingface import hub
from workbench.cases.inputs import image_samples
from workbench.cases.script import seeded
from workbench.readers.checks import one_of, require, whole_number
from workbench.results.errors import InputError, UnavailableError

SD_VAE = DefaultCheckpoint("stabilityai/sd-vae-ft-mse")
_WIDTHS = {"full": (128, 256, 512, 512), "small": (32, 32, 64, 64)}


class Encoder(nn.Module):
    """Image to moments: the means, then the log variances."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.encoder = vae.encoder
        self.quant_conv = vae.quant_conv or nn.Identity()

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.quant_conv(self.encoder(image))


class Sampler(nn.Module):
    """Moments to latents. The noise is a buffer, because a seed does not carry across engines."""

    noise: torch.Tensor

    def __init__(self, noise: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("noise", noise)

    def forward(self, moments: torch.Tensor) -> torch.Tensor:
        mean, log_variance = moments.chunk(2, dim=1)
        return mean + torch.exp(0.5 * log_variance.clamp(-30.0, 20.0)) * self.noise


class Decoder(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.post_quant_conv = vae.post_quant_conv or nn.Identity()
        self.decoder = vae.decoder

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.post_quant_conv(latents))


class EncodeOrDecode(nn.Module):
    """`encode` or `decode` of any other autoencoder, whose own method knows its scaling, tiling and quantizing."""

    def __init__(self, vae: Any, method: str) -> None:
        super().__init__()
        unused = "decoder" if method == "encode" else "encoder"
        shared = {id(item): item for item in (*vae.parameters(), *vae.buffers())}
        self.vae = copy.deepcopy(vae, shared)
        self.method = method
        if hasattr(self.vae, unused):
            # Its layers go, but it stays: video autoencoders walk both halves to reset their caches.
            for name, _ in list(getattr(self.vae, unused).named_children()):
                delattr(getattr(self.vae, unused), name)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = getattr(self.vae, self.method)(x)[0]
        return result if isinstance(result, torch.Tensor) else result.parameters


def sd_vae(
    paths: Sequence[Path],
    /,
    *,
    size: int = 128,
    skip_attention: bool = False,
    seed: int = 0,
    feed: Literal["auto", "reference", "chained"] = "auto",
    checkpoint: str = SD_VAE,
    preset: Literal["full", "small"] = "full",
) -> Case:
    _check(size, seed, feed)
    whole_number("size", size, multiple=8)
    if one_of("preset", preset, tuple(_WIDTHS)) == "small":
        if checkpoint != RANDOM and not isinstance(checkpoint, DefaultCheckpoint):
            raise InputError(
                "preset=small has random weights, so it cannot take a checkpoint. Leave out one of the two."
            )
        checkpoint = RANDOM

    def build(source: str) -> Case:
        if source != RANDOM:
            return _staged(_pretrained(source), paths, size, skip_attention, seed, feed, hub.provenance(source))
        note = (
            f"The weights are random (seed {seed}), in {'the' if preset == 'full' else 'a narrowed'} architecture of "
            "Stable Diffusion's VAE. The output does not resemble the input, so PSNR against it means little."
        )
        return _staged(_random_vae(preset, seed), paths, size, skip_attention, seed, feed, [note])

    return build_or_stand_in(build, checkpoint)


def autoencoder(
    source: str,
    paths: Sequence[Path],
    /,
    *,
    size: int = 64,
    skip_attention: bool = False,
    seed: int = 0,
    feed: Literal["auto", "reference", "chained"] = "auto",
) -> Case:
    _check(size, seed, feed)
    vae = _pretrained(source)
    with hub.loading(source):
        return _staged(vae, paths, size, skip_attention, seed, feed, hub.provenance(source))


def _check(size: int, seed: int, feed: str) -> None:
    whole_number("size", size, least=8, most=8192)
    whole_number("seed", seed, least=0)
    one_of("feed", feed, FEEDS)


def _pretrained(source: str) -> Any:
    config, subfolder = hub.read_config(source)
    kind = str(config.get("_class_name"))
    if not any(word in kind for word in ("Autoencoder", "VAE", "VQModel")):
        raise InputError(f"{source} is no diffusers autoencoder (its class is {kind}). Load it in FILE.py:FUNC.")
    weights = hub.weight_files(source, f"{subfolder}diffusion_pytorch_model")
    model_class = getattr(require("diffusers.models.autoencoders", "An autoencoder"), kind, None)
    if model_class is None:
        raise UnavailableError(f"This diffusers has no {kind}. Run: pip install --upgrade diffusers")
    with hub.loading(source):
        vae, info = model_class.from_pretrained(
            weights.paths[0].parent,
            variant=weights.variant,
            use_safetensors=True,
            low_cpu_mem_usage=False,
            output_loading_info=True,
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{source} lacks {len(missing)} weights, such as {missing[0]}. Save or download it again.")
    return vae.float()


def _random_vae(preset: str, seed: int) -> Any:
    autoencoders = require("diffusers.models.autoencoders", "sd-vae")
    with seeded(seed):
        return autoencoders.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=_WIDTHS[preset],
            layers_per_block=2 if preset == "full" else 1,
            norm_num_groups=32 if preset == "full" else 8,
            sample_size=256,
        )


@torch.no_grad()
def _staged(vae: Any, paths: Sequence[Path], size: int, skip: bool, seed: int, feed: Any, notes: list[str]) -> Case:
    vae.eval()
    samples, input_notes = image_samples(paths, (size, size), channels=vae.config.get("in_channels", 3))
    if any(isinstance(module, nn.Conv3d) for module in vae.modules()):  # A picture is a video of one frame.
        samples = [(image.unsqueeze(2),) for (image,) in samples]
    image = samples[0][0]

    stages: dict[str, nn.Module]
    latent_shape: Sequence[int] | None
    if type(vae).__name__ == "AutoencoderKL":
        side = size // 2 ** (len(vae.config.block_out_channels) - 1)
        latent_shape = (1, vae.config.latent_channels, whole_number("size ÷ the encoder's stride", side), side)
        stages = {"encoder": Encoder(vae), "decoder": Decoder(vae)}
    else:
        encoded = vae.encode(image)[0]
        latent_shape = None if isinstance(encoded, torch.Tensor) else encoded.mean.shape
        stages = {"encoder": EncodeOrDecode(vae, "encode"), "decoder": EncodeOrDecode(vae, "decode")}
    if latent_shape:
        noise = torch.randn(latent_shape, generator=torch.Generator().manual_seed(seed))
        stages = {"encoder": stages["encoder"], "latents": Sampler(noise), "decoder": stages["decoder"]}
    whole_model = nn.Sequential(*stages.values()).eval()

    if skip:
        notes = [*notes, _skip_attention(whole_model, image)]
    return Case(stages, samples, notes=(*notes, *input_notes), image_range=(-1.0, 1.0), feed=feed)


def _skip_attention(model: nn.Module, image: torch.Tensor) -> str:
    """Take out the middle blocks' attention, and say what that costs."""
    blocks: list[Any] = [m for name, m in model.named_modules() if name.endswith("mid_block")]
    blocks = [block for block in blocks if any(getattr(block, "attentions", ()))]
    if not blocks:
        raise InputError("This autoencoder has no attention in a middle block. Leave out skip_attention.")

    def psnr() -> float:
        return 10 * math.log10(2.0**2 / (model(image).clamp(-1, 1) - image).double().square().mean().item())

    before = psnr()
    for block in blocks:
        block.attentions = nn.ModuleList([None] * len(block.attentions)).eval()  # type: ignore[list-item]
    after = psnr()
    return (
        f"The middle blocks' attention is skipped. On the CPU in float32, PSNR against the input is {before:.2f} dB "
        f"with attention and {after:.2f} dB without: the skip costs {before - after:.2f} dB."
    )
