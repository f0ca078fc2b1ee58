"""The usual measures of how alike two predictions, embeddings or images are. Each gives one value a row or image."""

from __future__ import annotations

import torch
from torch.nn import functional

# The window and the constants are those of Wang, Bovik, Sheikh and Simoncelli (2004), who defined SSIM.
SSIM_WINDOW = 11
_SSIM_SIGMA = 1.5
_SSIM_K1 = 0.01
_SSIM_K2 = 0.03


def differs_in_non_finite(output: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """True where either is NaN or infinite, unless both are so alike, as a logit that is masked with -inf is."""
    alike = (output == reference) | (output.isnan() & reference.isnan())
    return ~(alike | (output.isfinite() & reference.isfinite()))


def rank_of_top_class(scores: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Where the reference's best class stands in each row of `scores`, from 0. Ties go to the first, as in argmax.

    A spoiled row ranks it last, since argmax would take a NaN for the highest score, and might agree by luck.
    """
    best = reference.argmax(-1, keepdim=True)
    own = scores.gather(-1, best)
    classes = scores.shape[-1]
    ahead = (scores > own) | ((scores == own) & (torch.arange(classes) < best))
    return ahead.sum(-1).masked_fill(differs_in_non_finite(scores, reference).any(-1), classes)


def kl_divergence(logits: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """KL(softmax(reference) ‖ softmax(logits)) of each row, in nats."""
    ours = logits.double().log_softmax(-1)
    theirs = reference.double().log_softmax(-1)
    terms = (theirs.exp() * (theirs - ours)).masked_fill(theirs.isneginf(), 0)
    return terms.sum(-1).clamp(min=0)  # Rounding can take the sum for two equal rows just below zero.


def cosines(vectors: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Of each pair of rows. It is 1 if both are zero, as padding is, and 0 if only one is."""
    vectors, reference = vectors.double(), reference.double()
    norms = vectors.norm(dim=-1) * reference.norm(dim=-1)
    return torch.where(norms == 0, (vectors == reference).all(-1).double(), (vectors * reference).sum(-1) / norms)


def psnr(images: torch.Tensor, reference: torch.Tensor, data_range: float) -> torch.Tensor:
    """Of each NCHW image, in dB."""
    return 10 * torch.log10(data_range**2 / (images.double() - reference.double()).square().mean((1, 2, 3)))


def ssim(images: torch.Tensor, reference: torch.Tensor, data_range: float) -> torch.Tensor:
    """The structural similarity of each NCHW image: a mean over its channels and every whole window in them."""
    weights = torch.signal.windows.gaussian(SSIM_WINDOW, std=_SSIM_SIGMA, dtype=torch.float64)
    weights /= weights.sum()

    def local_mean(planes: torch.Tensor) -> torch.Tensor:
        return functional.conv2d(functional.conv2d(planes, weights.view(1, 1, -1, 1)), weights.view(1, 1, 1, -1))

    def of_plane(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        x, y = x.double()[None], y.double()[None]
        mean_x, mean_y = local_mean(x), local_mean(y)
        squares = mean_x.square() + mean_y.square()
        product = mean_x * mean_y
        variances = local_mean(x * x + y * y) - squares
        covariance = local_mean(x * y) - product
        c1, c2 = (_SSIM_K1 * data_range) ** 2, (_SSIM_K2 * data_range) ** 2
        return ((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean()

    planes = [of_plane(x, y) for x, y in zip(images.flatten(0, 1), reference.flatten(0, 1), strict=True)]
    return torch.stack(planes).view(len(images), -1).mean(1)
