import pytest
import torch

from workbench.numerics.assessment import assess
from workbench.numerics.floor import Floor
from workbench.numerics.scales import count_by_octave, gaps, ordinary_size

RANDOM = torch.Generator().manual_seed(0)
SCORES = torch.randn(64, 48, generator=RANDOM, dtype=torch.float64)
CHANCE = torch.rand(SCORES.shape, generator=RANDOM)


def floor_of(change):
    def noisy():
        return change(SCORES + 1e-7 * torch.randn(SCORES.shape, generator=RANDOM, dtype=torch.float64)).float()

    return Floor.from_trials(change(SCORES), [noisy() for _ in range(4)], torch.float32), noisy()


def test_values_that_are_spread_smoothly_have_no_gap():
    tensors = (torch.randn(size, generator=RANDOM, dtype=torch.float64) for size in (2, 5, 30, 1000) * 200)
    assert not any(gaps(count_by_octave(tensor)) for tensor in tensors)


def test_a_mask_does_not_set_the_ordinary_size():
    assert ordinary_size(SCORES.masked_fill(CHANCE < 0.99, -1e9)) == pytest.approx(0.67, abs=0.3)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.masked_fill(CHANCE < 0.7, -1e9),
        lambda x: x.masked_fill(CHANCE < 0.999, torch.finfo(torch.float32).min),
        lambda x: x + (CHANCE < 0.5) * -1e9,
        lambda x: x.masked_fill(CHANCE < 0.001, 1e12),
        lambda x: (x * 1e-9).masked_fill(CHANCE < 0.9, 1.0),
    ],
)
def test_scores_are_judged_at_their_own_scale(change):
    floor, sound = floor_of(change)

    assert assess(sound, floor).status == "ok"
    assert assess(change(SCORES * 1.001).float(), floor).status == "wrong"


def test_the_zeros_of_a_mask_are_judged_too():
    mask = (CHANCE < 0.5).double() * -1e9
    floor = Floor.from_trials(mask, [mask.float()], torch.float32)

    assert assess(mask.float(), floor).status == "ok"
    assert assess(mask.float() + 0.5, floor).status == "wrong"


def test_a_fault_in_the_smallest_row_raises_suspicion():
    scales = torch.logspace(-12, 0, len(SCORES), dtype=torch.float64)[:, None]
    floor, sound = floor_of(lambda x: x * scales)
    faulty = sound.clone()
    faulty[0] *= 1.01

    assert (assess(sound, floor).status, assess(faulty, floor).status) == ("ok", "elevated")
