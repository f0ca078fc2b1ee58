"""An ideal engine, whose only error is rounding. How far it ends from the reference is the noise floor."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch

from workbench.graph import ops
from workbench.graph.arithmetic import products
from workbench.graph.arithmetic.evaluate import Arithmetic, Values
from workbench.graph.ir import Graph, Node
from workbench.graph.quantized import qdq
from workbench.numerics.formats import TF32, TF32_MANTISSA, Narrow, is_inexact, is_narrow, keep_bits, roundoff
from workbench.numerics.metrics import rms

# The RMS error of a sum of n terms taken in order is about this × √n roundings of the result. Each addition errs by
# 0.42 roundings RMS of a partial sum, and the partial sums of a random walk are 1/√2 of the result's size.
_SUM_GROWTH = 0.3
# This is far from the seeds that people use, since noise from the same stream as an input would be correlated with it.
_SEED = 0x5EED_F100
# A lenient floor lets a function such as exp err by 8 ulps, which is the order of what GPU libraries promise.
_APPROXIMATION_ROUNDINGS = 16
# A value within two ulps of a jump may fall on either side of it.
_JUMP_ROUNDINGS = 4
# An integer kernel rounds its bias and its multiplier, and may round twice, so a value this share of a level from the
# middle between two levels may go to either. That moves one element in eight.
_INTEGER_KERNEL_LEVELS = 0.25
# An input that was rounded on its way out of the engine is off by 0.42 roundings RMS, and this is a little more.
_READ_BACK_ROUNDINGS = 0.5
# Each trial moves a result by this many roundings before it rounds it, so that the trials differ.
_DITHER_ROUNDINGS = 0.25
# The absolute error in an activation's flat tail. In half precision it comes from rounding a gate near 1, and in fp32
# from the approximation of erf or tanh as well.
_TAIL_ROUNDINGS, _NARROW_TAIL_ROUNDINGS = 2.0, 0.25
# From here on every fp32 number is whole. Such values are masks or counts, and noise could make them overflow.
_LARGEST_DISTURBED = 2**24
# Noise that is uniform within this bound has unit variance.
_UNIT_NOISE = math.sqrt(3)
# Drawing noise for each element of a large tensor takes longer than its operator, so a stretch of this length repeats.
# It is prime, and so falls on other places in each row and channel.
_NOISE_PERIOD = 32749
_LARGE_TENSOR = 1 << 20
# A result of these near 0 is the logarithm of a sum near 1, so it is right only in absolute terms.
_LOG_OF_A_SHARE = ("log_softmax", "_log_softmax", "cross_entropy_loss")
# Engines may flush subnormal numbers to zero within these, and every second trial does. A log after one shows it.
_UNDERFLOWING = ("softmax", "_softmax", "exp", "sigmoid")
# Rounding to nearest errs by this many roundings, RMS.
_USUAL_ROUNDING = 0.42


class IdealEngine(Arithmetic):
    """An ideal engine. It rounds each result to the claimed dtype, and errs at random by what sound arithmetic may.

    Args:
        trial: Seeds the errors, and its parity decides which way values at the edge of a jump fall.
        lenient: For one operator on inputs read back from an engine. Those inputs may themselves have been rounded on
            the way out, and functions may be approximated to several ulps.
        narrow_sums: Accumulate in the claimed dtype, and not in fp32 as is usual.
        gain: Multiplies the errors. Trials then come in pairs with opposite errors, so that a value near a jump crosses
            it in one of the two.
        also_judged: Names the inner values that are held to their floors, as the outputs are.
    """

    undefined = math.nan  # No floor then judges those elements.

    def __init__(
        self,
        graph: Graph,
        narrow: Narrow | None,
        trial: int,
        *,
        lenient: bool = False,
        narrow_sums: bool = False,
        gain: float = 1.0,
        also_judged: Iterable[str] = (),
    ) -> None:
        super().__init__(graph, narrow)
        self.lenient, self.narrow_sums = lenient, narrow_sums
        self.readings = {node.inputs[0]: node for node in graph.nodes if qdq.is_reading(node)}
        self.last_activations = set() if lenient else _last_activations(graph, {*graph.outputs, *also_judged})
        self.direction = 1 if trial % 2 else -1
        seed = _SEED + (trial if gain == 1 else trial // 2)
        self._random_on = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))
        self.gain = gain if gain == 1 else gain * self.direction

    def compute(self, node: Node, values: Values) -> list[torch.Tensor]:
        if reading := self.readings.get(node.outputs[0]):
            return self._requantize(node, values, qdq.IntegerGrid.of(reading, self.graph, values.__getitem__))
        floats = [name for name in (*node.outputs, *node.inputs) if is_inexact(self.graph.layouts[name].dtype)]
        if not floats:
            return super().compute(node, values)
        dtype = self.claimed(floats[0])
        if (
            dtype == torch.float32
            and node.site.short_op.startswith("dequantize")
            and node.inputs[0] in self.graph.constants
        ):
            return super().compute(node, values)  # It gives a weight, which is no less exact than a stored one.
        work = self._work(floats)
        inner = roundoff(dtype) if self.narrow_sums else min(roundoff(dtype), roundoff(torch.float32))
        length = ops.summed_terms(node, self.graph, values.__getitem__)
        drift = inner * _SUM_GROWTH * math.sqrt(length) if length > 1 else 0.0
        if ops.approximates(node.site) and not self.narrow_sums:
            drift += inner * (_APPROXIMATION_ROUNDINGS if self.lenient else 1)

        arguments = {name: values[name] for name in node.inputs}
        self._disturb(node, arguments, drift + inner if length > 1 else 0.0, work)
        if self.narrow == TF32 and dtype == torch.float32 and ops.holds_products(node.site):
            self._as_tf32(arguments)
        results = self.call(node, arguments, work)
        if node in self.without_float64:
            results, drift = self._with_its_own_error(node, arguments, work, inner)
        if (self.lenient or node in self.last_activations) and ops.saturates(node.site) and dtype.is_floating_point:
            results[0] = results[0] + self._tail_error(node, arguments[node.inputs[0]], results[0], dtype)
        if node.site.short_op in _LOG_OF_A_SHARE:
            results[0] = results[0] + self._noise(results[0]) * inner
        if self.direction > 0 and dtype == torch.float32 and node.site.short_op in _UNDERFLOWING:
            results[0] = _without_subnormal_part(results[0])
        names = (*node.outputs, *node.writes)
        pairs = zip(names, results, strict=False)
        return [self._round(node, tensor, self.claimed(name), drift) for name, tensor in pairs]

    def _with_its_own_error(
        self, node: Node, arguments: Values, work: torch.dtype, inner: float
    ) -> tuple[list[torch.Tensor], float]:
        """For a kernel that has no float64 form, so that the reference errs as it does. Also returns its drift.

        On inputs that are a rounding away, its errors are drawn anew. What it computes is unknown, so it is allowed
        a sum over the longest dimension that it gets.
        """
        rounding = roundoff(self.without_float64[node])
        moved = dict(arguments)
        for name, tensor in arguments.items():
            if tensor.is_floating_point() and tensor.itemsize > 1 and not _is_whole(tensor):
                moved[name] = tensor.to(work) * (1 + self._noise(tensor).to(work) * rounding)
        longest = max((size for tensor in arguments.values() for size in tensor.shape), default=1)
        return self.call(node, moved, work), inner * (1 + _SUM_GROWTH * math.sqrt(longest))

    def _work(self, floats: list[str]) -> torch.dtype:
        """A dtype whose own rounding is far below that of these values."""
        return torch.float32 if all(is_narrow(self.claimed(name)) for name in floats) else torch.float64

    def _requantize(self, node: Node, values: Values, grid: qdq.IntegerGrid) -> list[torch.Tensor]:
        arguments = {name: values[name] for name in node.inputs}
        given = arguments[node.inputs[0]].float()
        levels = self._uniform(given, _INTEGER_KERNEL_LEVELS)
        return self.call(
            node, arguments | {node.inputs[0]: levels.mul_(grid.usable_spacing).add_(given)}, torch.float32
        )

    def _disturb(self, node: Node, arguments: Values, sums: float, work: torch.dtype) -> None:
        """Noise on the inputs shows how much an operator's cancellation or conditioning magnifies its rounding."""
        at_jump = ops.jumps(node, self.graph) and (self.lenient or ops.is_quantization(node.site))
        if not (at_jump or sums or self.lenient) or (ops.is_quantization(node.site) and not at_jump):
            return
        for name, tensor in arguments.items():
            # Counts, masks and positions are exact on every engine, and so are their sums. A norm of them is not.
            stays_exact = not ops.accumulates(node.site) or ops.only_sums(node.site)
            if not tensor.is_floating_point() or (stays_exact and _is_whole(tensor)):
                continue
            own = roundoff(self.claimed(name))
            wide = tensor.to(work)
            read_back = own * _READ_BACK_ROUNDINGS if self.lenient else 0.0
            size = self.direction * _JUMP_ROUNDINGS * own if at_jump else self._noise(wide) * (sums + read_back)
            arguments[name] = torch.where(wide.abs() < _LARGEST_DISTURBED, wide + wide * size, wide)
            if at_jump or not self.lenient or ops.is_product(node.site):
                return

    def _as_tf32(self, arguments: Values) -> None:
        """Some chips round the operands of a product and others cut their bits off, so the trials do each in turn."""
        for name, tensor in arguments.items():
            if self.graph.layouts[name].dtype == torch.float32 and tensor.abs().lt(_LARGEST_DISTURBED).all():
                arguments[name] = keep_bits(tensor, TF32_MANTISSA, truncate=self.direction > 0)

    def _tail_error(self, node: Node, given: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A few roundings of the whole output's size, and of the gate, however small the element itself is."""
        size: torch.Tensor | float = rms(exact.nan_to_num(0.0, 0.0, 0.0))
        if ops.is_gated(node.site):
            size += given.to(exact.dtype).abs().nan_to_num(0.0, 0.0, 0.0)
        roundings = _NARROW_TAIL_ROUNDINGS if is_narrow(dtype) else _TAIL_ROUNDINGS
        return self._noise(exact) * size * (roundoff(dtype) * roundings)

    def _round(self, node: Node, exact: torch.Tensor, dtype: torch.dtype, drift: float) -> torch.Tensor:
        if not is_inexact(dtype):
            return exact
        rounded = exact.to(dtype)
        needs_rounding = rounded != exact if dtype != exact.dtype else exact.real != exact.real.round()
        if not needs_rounding.any():
            return rounded
        moved = (exact + exact * self._noise(exact) * math.hypot(roundoff(dtype) * _DITHER_ROUNDINGS, drift)).to(dtype)
        if dtype.itemsize == 1:  # float8 has no kernels for what follows
            return moved
        return torch.where(needs_rounding & moved.isfinite(), moved, rounded)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        """Uniform noise of unit variance, times the gain."""
        return self._uniform(like, _UNIT_NOISE).mul_(self.gain)

    def _uniform(self, like: torch.Tensor, bound: float) -> torch.Tensor:
        repeats = like.numel() > _LARGE_TENSOR and like.device.type == "cpu"
        drawn = torch.empty(_NOISE_PERIOD if repeats else like.shape, device=like.device)
        drawn.uniform_(-bound, bound, generator=self._random_on(like.device))
        return drawn.repeat(like.numel() // _NOISE_PERIOD + 1)[: like.numel()].view(like.shape) if repeats else drawn


class MagnifiedIdealEngine(IdealEngine):
    """An ideal fp32 engine at the speed of a real one: it works in fp32, and errs `FACTOR` times as much as it should.

    Its own rounding is then lost in those errors. They are still small, so the output moves in proportion to them, and
    its error ÷ `FACTOR` is the floor. That does not hold for a graph with jumps.
    """

    FACTOR = 256

    def _work(self, floats: list[str]) -> torch.dtype:
        return torch.float32

    def _disturb(self, node: Node, arguments: Values, sums: float, work: torch.dtype) -> None:
        if not sums:
            return
        stays_exact = ops.only_sums(node.site)
        for name, tensor in arguments.items():
            if tensor.is_floating_point() and not (stays_exact and _is_whole(tensor)):
                arguments[name] = self._moved(tensor, sums)
                return

    def _tail_error(self, node: Node, given: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return super()._tail_error(node, given, exact, dtype) * self.FACTOR

    def _round(self, node: Node, exact: torch.Tensor, dtype: torch.dtype, drift: float) -> torch.Tensor:
        if not dtype.is_floating_point or ops.only_moves(node.site) or _is_whole(exact):
            return exact
        return self._moved(exact, math.hypot(roundoff(dtype) * _USUAL_ROUNDING, drift))

    def _moved(self, tensor: torch.Tensor, share: float) -> torch.Tensor:
        """Each element off by this share of itself, RMS and before it is magnified, in one pass over the memory."""
        values = tensor.float().reshape(-1)
        factors = self._noise(values[:_NOISE_PERIOD]).mul_(share * self.FACTOR).add_(1)
        moved = torch.empty_like(values)
        rest = len(values) % _NOISE_PERIOD
        torch.mul(values[:rest], factors[:rest], out=moved[:rest])
        if len(values) > rest:
            torch.mul(values[rest:].view(-1, _NOISE_PERIOD), factors, out=moved[rest:].view(-1, _NOISE_PERIOD))
        return moved.view(tensor.shape)


class CheckedProducts(Arithmetic):
    """A quicker reference: a product runs in fp32, and stands if a float64 check finds it within its own floor."""

    def compute(self, node: Node, values: Values) -> list[torch.Tensor]:
        arguments = {name: values[name] for name in node.inputs}
        if products.can_be_checked(node, arguments) and self.claimed(node.outputs[0]) != torch.float64:
            result = self.call(node, arguments, torch.float32)[0].double()
            roundings = 1 + _SUM_GROWTH * math.sqrt(ops.summed_terms(node, self.graph, values.__getitem__))
            if products.is_right(node, arguments, result, roundings * roundoff(torch.float32)):
                return [result]
        return super().compute(node, values)


def _last_activations(graph: Graph, judged: set[str]) -> set[Node]:
    """The activations whose values reach a judged value as they are, or only scaled and shifted.

    The error in their flat tails is part of that value's floor, since its tiny values are judged at their own scale.
    Elsewhere it is left out, so that an operator which magnifies that error, such as a log, still brings it out.
    """
    reaching, found = set(judged), set()
    for node in reversed(graph.nodes):
        if reaching.isdisjoint(node.outputs):
            continue
        if ops.saturates(node.site):
            found.add(node)
        elif (
            node.is_view or ops.only_moves(node.site) or not (ops.approximates(node.site) or ops.is_product(node.site))
        ):
            reaching.update(node.inputs)
    return found


def _without_subnormal_part(positive: torch.Tensor) -> torch.Tensor:
    """The nearest multiple of fp32's smallest normal number that is not larger."""
    info = torch.finfo(torch.float32)
    is_tiny = positive < info.tiny / info.eps
    return torch.where(is_tiny, (positive / info.tiny).floor() * info.tiny, positive) if is_tiny.any() else positive


def _is_whole(tensor: torch.Tensor) -> bool:
    head = tensor[(0,) * (tensor.dim() - 1)].double() if tensor.numel() else tensor.double()
    return bool((head == head.round()).all() and (tensor.double() == tensor.double().round()).all())
