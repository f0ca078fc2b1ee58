import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.metrics import normalized_root_mse, peak_signal_noise_ratio

from workbench.numerics.confidence import rate_ruled_out, runs_needed
from workbench.numerics.formats import keep_bits, surviving_bits
from workbench.numerics.layout import Layout, digest, restride
from workbench.numerics.metrics import difference, statistics


@settings(max_examples=25, derandomize=True, deadline=None)
@given(size=st.sampled_from([1, 7, 1000, 300_001]), offset=st.sampled_from([0, 1e4]), seed=st.integers(0, 99))
def test_statistics_match_numpy_over_the_finite_values(size, offset, seed):
    values = (np.random.default_rng(seed).normal(size=size) + offset).astype(np.float32)
    spoiled = np.concatenate([values, [np.nan, np.inf, -np.inf, 0]]).astype(np.float32)
    finite = np.append(values, 0).astype(np.float64)

    found = statistics(torch.from_numpy(spoiled))

    assert (found.min, found.max, found.absmax) == (finite.min(), finite.max(), np.abs(finite).max())
    assert (found.mean, found.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-9)
    assert (found.nan_count, found.inf_count, found.zero_share) == (1, 2, 1 / (size + 4))


def test_differences_match_scikit_image_and_numpy():
    random = np.random.default_rng(0)
    image = random.uniform(-1, 1, (3, 300, 300))
    noisy = image + random.normal(0, 0.01, image.shape)

    found = difference(torch.from_numpy(noisy), torch.from_numpy(image), data_range=2)

    assert found.psnr == pytest.approx(peak_signal_noise_ratio(image, noisy, data_range=2))
    assert found.error == pytest.approx(normalized_root_mse(image, noisy))
    assert found.sqnr == pytest.approx(10 * np.log10((image**2).sum() / ((noisy - image) ** 2).sum()))
    assert found.cosine == pytest.approx(np.vdot(image, noisy) / np.linalg.norm(image) / np.linalg.norm(noisy))
    assert found.worst_error == np.abs(noisy - image).max()


def test_measuring_leaves_a_float64_tensor_alone():
    tensor = torch.arange(5.0, dtype=torch.float64)
    statistics(tensor), difference(tensor, tensor + 1)
    assert tensor.tolist() == [0, 1, 2, 3, 4]


def test_empty_equal_and_boolean_tensors():
    assert math.isnan(statistics(torch.empty(0, 3)).mean)
    assert statistics(torch.tensor([True, False, False, False])).mean == 0.25
    assert difference(torch.ones(3), torch.ones(3)).psnr == math.inf


def test_clean_runs_rule_out_a_rate():
    assert rate_ruled_out(30) == pytest.approx(0.095, abs=1e-3)
    assert (runs_needed(0.2), runs_needed(1.0)) == (24, 1)


def test_keeping_bits_equals_casting_within_a_formats_range():
    values = torch.rand(100, generator=torch.Generator().manual_seed(0)) + 1
    assert torch.equal(keep_bits(values, 7), values.bfloat16().float())
    assert (surviving_bits(2**-10, torch.float32), surviving_bits(0.0, torch.float32)) == (10, 23)


def test_a_digest_ignores_strides_but_not_shape_or_dtype():
    tensor = torch.arange(6.0).view(2, 3)
    assert digest(restride(tensor, (1, 2))) == digest(tensor)
    assert len({digest(tensor), digest(tensor.view(3, 2)), digest(tensor.view(torch.int32))}) == 3
    assert str(Layout.of(tensor.t())) == "float32[3, 2] strides (1, 3)"
