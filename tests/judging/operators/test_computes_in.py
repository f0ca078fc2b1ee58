"""An engine is judged by the precision that it is meant to work in, and faults still show behind that."""

import pytest
import torch
from torch import nn

from tests.judging.one_operator import observed, randn
from workbench.backends.protocol import Switch
from workbench.backends.spec import parse_spec
from workbench.judging.operators.check import judge_operator
from workbench.numerics.formats import TF32, keep_bits
from workbench.results.errors import InputError
from workbench.results.investigation import select
from workbench.results.records import Reproducer, Workaround

ROUNDS_PRODUCTS = dict(effect="narrow_inputs", op="addmm")
QNN_INFINITY = 131008.0


@pytest.mark.parametrize(("given", "kept"), [("fp16", "float16"), ("TF32", "tf32"), ("hf32", "tf32")])
def test_every_backend_takes_the_usual_spellings(given, kept):
    for name in ("cpu", "onnxruntime", "recorded,path=dumps"):
        assert parse_spec(f"{name},computes_in={given}").info.computes_in == kept


@pytest.mark.parametrize("given", ["int8", "fp17", "16", "true"])
def test_nonsense_is_refused_with_the_choices(given):
    with pytest.raises(InputError, match="Use float16, bfloat16, tf32"):
        parse_spec(f"cpu,computes_in={given}")


@pytest.mark.parametrize(("unless_set", "said"), [("STRICT", "Being strict restores"), (None, "does not restore")])
def test_a_sound_device_gets_a_note_and_its_switch_is_run(
    investigate, planted_device, mlp, monkeypatch, unless_set, said
):
    switch = Switch("precision", "being strict", env={"STRICT": "1"}, code="strict()")
    monkeypatch.setattr("workbench.backends.pytorch.eager.TorchDevice.switches", lambda *_: [switch])
    device = planted_device(dict(ROUNDS_PRODUCTS, dtype="bfloat16", unless_set=unless_set))

    inv = investigate(*mlp, f"{device},computes_in=bfloat16", runs=1)

    (note,) = inv.findings
    assert (inv.verdict, note.kind, note.note) == ("healthy", "lower-precision", True)
    assert "computes_in=bfloat16" in note.summary and said in note.summary
    assert len(select(inv, Workaround)) == bool(unless_set)


def test_a_fault_behind_tf32_is_located_and_reduced(investigate, planted_device, mlp):
    device = planted_device(ROUNDS_PRODUCTS, dict(effect="scale", op="gelu", width=64, factor=1.05))

    inv = investigate(*mlp, f"{device},computes_in=tf32", runs=1, probes=["locate", "reduce"])

    assert [(c.op, c.module, c.proven) for f in inv.findings for c in f.culprits] == [
        ("aten.gelu.default", "blocks.1.act", True)
    ]
    assert len(select(inv, Reproducer)) == 1


class Grows(nn.Module):
    def forward(self, x):
        return (x * 1e5).relu() / 1e5


def test_a_model_beyond_fp16s_range_is_neither_healthy_nor_the_engines_fault(investigate, planted_device):
    device = planted_device(dict(effect="narrow_output", op="mul"))

    inv = investigate(Grows(), (randn(8, 8),), f"{device},computes_in=float16", runs=1)

    assert (inv.verdict, [finding.kind for finding in inv.findings]) == ("faulty", ["overflow"])
    assert "aten.mul.Tensor reaches" in inv.reason and "computes_in=float16" in inv.reason


def in_fp16(function, *, saturating=False):
    def engine(*inputs):
        result = function(*(x.half().float() for x in inputs)).half().float()
        return result.clamp(-QNN_INFINITY, QNN_INFINITY) if saturating else result

    return engine


def naive_logsigmoid(x):
    return -(1 + (-x).exp().half().float().clamp(max=QNN_INFINITY)).log()


def truncating(a, b):
    return keep_bits(a, 10, truncate=True) @ keep_bits(b, 10, truncate=True)


SCORES, MASK = randn(16, 16), torch.full((16, 16), torch.finfo(torch.float32).min).triu(1)
POSITIVE = randn(64, 64).abs()


@pytest.mark.parametrize(
    ("function", "engine", "inputs", "narrow", "status"),
    [
        (torch.add, in_fp16(torch.add, saturating=True), (SCORES, MASK), torch.float16, "ok"),
        (torch.add, in_fp16(torch.sub, saturating=True), (SCORES, MASK), torch.float16, "wrong"),
        (torch.exp, in_fp16(torch.exp, saturating=True), (SCORES * 8,), torch.float16, "ok"),
        # Its inputs and its result are both within the range, so the overflow on the way is its own.
        (nn.functional.logsigmoid, naive_logsigmoid, (SCORES * 50,), torch.float16, "wrong"),
        # An operator that falls back to fp32 is better than promised.
        (torch.log, torch.log, (SCORES.abs() * 1e-9,), torch.float16, "ok"),
        (torch.mm, truncating, (POSITIVE, POSITIVE.T + 1), TF32, "ok"),
        (torch.mm, lambda a, b: a @ b * 1.01, (POSITIVE, POSITIVE.T + 1), TF32, "wrong"),
        (torch.tanh, in_fp16(torch.tanh), (SCORES,), TF32, "wrong"),
    ],
)
def test_each_operator_is_held_to_the_format_within_its_range(function, engine, inputs, narrow, status):
    assert judge_operator(observed(function, engine, *inputs), narrow).status == status
