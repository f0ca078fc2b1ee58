import re

import diffusers
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

from workbench.cases.load import load_case, parameters
from workbench.results.errors import InputError

SMALL = {"preset": "small", "size": 32}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=4).eval()
    pipeline = tmp_path_factory.mktemp("pipeline")
    vae.save_pretrained(pipeline / "vae")
    return vae, pipeline


@torch.no_grad()
def test_the_stages_compute_what_diffusers_does(saved, run):
    vae, pipeline = saved
    case = load_case("sd-vae", {"checkpoint": str(pipeline / "vae"), "size": 16, "seed": 3})
    image = case.inputs[0][0]

    wanted = vae(image, sample_posterior=True, generator=torch.Generator().manual_seed(3)).sample

    assert torch.equal(run(case), wanted)
    assert torch.equal(run(load_case(str(pipeline), {"size": 16, "seed": 3})), wanted)
    assert (list(case.model), case.image_range, case.name) == (["encoder", "latents", "decoder"], (-1, 1), "sd-vae")
    assert image.is_contiguous() and -1 <= image.min() < -0.9 and 0.7 < image.max() <= 1
    assert sum(p.numel() for stage in case.model.values() for p in stage.parameters()) == vae.num_parameters()
    assert not any(module.training for stage in case.model.values() for module in stage.modules())
    assert list(parameters(str(pipeline))) == ["size", "skip_attention", "seed", "feed"]


def test_the_cost_of_skipping_attention_is_measured(run):
    kept, skipped = load_case("sd-vae", SMALL), load_case("sd-vae", {**SMALL, "skip_attention": True})
    before, after = (
        peak_signal_noise_ratio(case.inputs[0][0].numpy(), run(case).clamp(-1, 1).numpy(), data_range=2)
        for case in (kept, skipped)
    )

    assert re.findall(r"(-?[\d.]+) dB", skipped.notes[1]) == [f"{x:.2f}" for x in (before, after, before - after)]
    assert [any("attentions" in key for key in c.model["decoder"].state_dict()) for c in (kept, skipped)] == [
        True,
        False,
    ]
    assert kept.notes[0].startswith("The weights are random (seed 0)")


@pytest.mark.parametrize(
    "build",
    [
        lambda: diffusers.AutoencoderTiny(encoder_block_out_channels=(4,) * 4, decoder_block_out_channels=(4,) * 4),
        lambda: diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4),
        lambda: diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1),
    ],
    ids=["tiny", "vq", "video"],
)
@torch.no_grad()
def test_other_autoencoders_are_staged_through_their_own_methods(tmp_path, run, build):
    vae = build().eval()
    vae.save_pretrained(tmp_path)
    case = load_case(str(tmp_path), {"size": 16})

    latents = vae.encode(case.inputs[0][0])[0]
    if "latents" in case.model:
        latents = latents.sample(torch.Generator().manual_seed(0))

    assert torch.equal(run(case), vae.decode(latents).sample)
    assert not any(".decoder." in key for key in case.model["encoder"].state_dict())


def test_pickled_weights_are_refused(saved, tmp_path):
    saved[0].save_config(tmp_path)
    torch.save(saved[0].state_dict(), tmp_path / "diffusion_pytorch_model.bin")
    with pytest.raises(InputError, match="convert them to safetensors"):
        load_case(str(tmp_path))
