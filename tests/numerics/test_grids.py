import pytest
import torch

from workbench.numerics.grids import grid_spacing


def normal(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("count", "step"), [(10, 0.031), (1000, 0.031), (1000, 1.3e-4)])
def test_a_dequantized_tensor_gives_its_step(count, step):
    assert grid_spacing((normal(count) / step).round() * step) == pytest.approx(step, rel=1e-3)


@pytest.mark.parametrize("count", [3, 10, 12, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_floats_have_none(count, dtype):
    assert {grid_spacing(normal(count, seed).to(dtype).float()) for seed in range(5)} == {None}
