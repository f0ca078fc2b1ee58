"""Each kind of fault that a probe tells apart, with the evidence that it gives."""

import subprocess
import sys

import pytest
import torch

import workbench as wb
from workbench.execution.sessions.target import Target
from workbench.results.investigation import select
from workbench.results.records import Reproducer, Trigger, Workaround


def kinds(inv):
    return {finding.kind for finding in inv.findings}


def answer(inv, words):
    (found,) = (h for h in inv.hypotheses if words in h.question)
    return found.answer, found.evidence


def test_a_sample_that_fails_only_after_another_is_a_state_leak_with_its_shortest_sequence(
    investigate, planted_device, mlp
):
    samples = [(torch.randn(rows, 32),) for rows in (4, 4, 12, 12, 6)]
    device = planted_device(dict(effect="leak", op="gelu", width=64))
    inv = investigate(mlp[0], samples, device, runs=6, probes=["sequence", "reduce"])

    leak = next(finding for finding in inv.findings if finding.kind == "state-leak")
    assert leak.summary.startswith("Sample 4 fails only after sample 3 (")
    assert (inv.culprit.op, inv.culprit.module, inv.culprit.proven) == ("aten.gelu.default", "blocks.1.act", True)
    assert (inv.table("sequence").query("order == 'alone'").status == "ok").all()
    assert "earlier.append" in (inv.folder / "repro.py").read_text()


def test_tells_the_first_call_from_any_call(investigate, planted_device, mlp):
    device = planted_device(dict(effect="noise", op="gelu", when="call.number == 0"))
    inv = investigate(*mlp, device, runs=9, probes=["sequence", "locate"])

    assert kinds(inv) == {"wrong", "unstable"}
    assert answer(inv, "only the first call") == ("confirmed", "3 of 3 first calls and 0 of 6 later ones failed.")
    assert inv.culprit.module == "blocks.0.act"


def test_notices_a_backend_that_overwrites_its_input(investigate, planted_device, mlp):
    device = planted_device(dict(effect="overwrite_input", op="native_layer_norm", module="blocks.0.norm"))
    inv = investigate(*mlp, device, runs=6, probes=["sequence"])

    assert answer(inv, "overwrite") == (
        "confirmed",
        "After a call, input 0 no longer holds the values that it was given.",
    )


@pytest.mark.parametrize(("effect", "expected"), [("unwritten", "confirmed"), ("zero_band", "ruled out")])
def test_stale_memory_is_confirmed_only_when_the_output_follows_the_fill(
    investigate, planted_device, mlp, effect, expected
):
    device = planted_device(dict(effect=effect, op="gelu", module="blocks.0.act"))
    inv = investigate(*mlp, device, runs=6, probes=["stale-memory", "locate"])

    assert answer(inv, "read before it is written")[0] == expected
    assert ("stale-memory" in kinds(inv)) == (expected == "confirmed")
    assert inv.culprit.module == "blocks.0.act"


@pytest.mark.parametrize(
    ("plant", "format"),
    [
        (dict(effect="narrow_output", op="addmm"), "float16"),
        (dict(effect="narrow_inputs", op="addmm"), "TF32"),
        (dict(effect="narrow_output", op="gelu", dtype="bfloat16"), "bfloat16"),
    ],
)
def test_names_the_format_that_fp32_behaves_like(investigate, planted_device, mlp, plant, format):
    inv = investigate(*mlp, planted_device(plant), runs=6, probes=["precision"])

    assert inv.verdict == "faulty"
    assert f"like {format}" in next(f.summary for f in inv.findings if f.kind == "lower-precision")


def test_a_wrong_formula_as_small_as_fp16_rounding_is_not_lower_precision(investigate, planted_device, mlp):
    inv = investigate(
        *mlp, planted_device(dict(effect="scale", op="gelu", factor=1.0003)), runs=6, probes=["precision"]
    )

    assert kinds(inv) == {"wrong"}


def test_runs_that_differ_in_the_last_bit_are_jitter_and_healthy(investigate, planted_device, mlp):
    inv = investigate(*mlp, planted_device(dict(effect="last_bit", op="addmm")), runs=6)

    assert (inv.verdict, kinds(inv), inv.runs.hash.nunique()) == ("healthy", {"jitter"}, 6)


@pytest.mark.parametrize("when", ["call.number > 0", "call.number == 2"])
def test_a_fault_under_the_floor_is_found_though_no_first_call_has_it(investigate, planted_device, mlp, when):
    mlp[0].blocks[2].down.weight.data *= 0.02
    device = planted_device(dict(effect="zero_last_row", op="gelu", width=80, when=when))
    inv = investigate(*mlp, device, dtype="bfloat16", runs=9, probes=["locate"])

    assert inv.runs.floor_ratio.max() < 2.5
    assert (inv.verdict, kinds(inv), inv.culprit.module) == ("faulty", {"unstable"}, "blocks.2.act")


def test_a_hang_is_a_finding(investigate, planted_device, mlp):
    inv = investigate(*mlp, planted_device(dict(effect="hang", op="gelu")), timeout=1, probes=())

    assert kinds(inv) == {"hang"}
    assert inv.runs.status.tolist() == ["hang", "hang"]


def test_a_first_call_that_compiles_for_longer_than_the_limit_is_no_hang(investigate, mlp, tmp_path):
    (plugin := tmp_path / "compiles.py").write_text(
        "import functools, subprocess, torch\n"
        "gelu = torch.nn.functional.gelu\n"
        "build = functools.cache(lambda: [subprocess.run(['sleep', '0.2']) for _ in range(12)])\n"
        "torch.nn.functional.gelu = lambda *args, **options: build() and gelu(*args, **options)\n"
    )
    assert investigate(*mlp, f"cpu,plugin={plugin}", timeout=1, runs=1, probes=()).verdict == "healthy"


@pytest.mark.parametrize("fact", [{"emulator": "of a chip"}, {"Vulkan device": "llvmpipe (software)"}])
def test_a_first_call_that_does_not_end_in_software_is_a_hang_only_by_the_users_limit(
    investigate, planted_device, mlp, monkeypatch, fact
):
    describe, device = Target._describe, planted_device(dict(effect="hang", op="gelu"))
    monkeypatch.setattr(Target, "_describe", lambda target: {**describe(target), **fact})
    monkeypatch.setattr("workbench.execution.sessions.job._LEAST_SECONDS_AT_FIRST_IN_SOFTWARE", 1)
    monkeypatch.setattr("workbench.execution.sessions.job._TIMES_THE_CPU", 0)

    with pytest.raises(wb.UnavailableError, match=r"no result after 1 s.*may only be slow.*is a hang\.$"):
        investigate(*mlp, device)
    assert kinds(investigate(*mlp, device, timeout=1, runs=1, probes=())) == {"hang"}


def test_a_reproducer_has_a_workaround_and_the_rule_for_its_sizes(investigate, planted_device, mlp):
    device = planted_device(dict(effect="zero_tail", op="gelu", tile=4))
    inv = investigate(*mlp, device, runs=6)

    assert select(inv, Trigger)[0].expression == "rows % 4 != 0"
    assert select(inv, Workaround)[0].title == "Run gelu on the CPU"
    (reproducer,) = select(inv, Reproducer)
    assert reproducer.operators == 1
    script = (inv.folder / "repro.py").read_text()
    assert "torch.randn(2, 2)" in script
    assert "workbench" not in script.replace(str(inv.folder.parent.parent), "")
    assert len(script.strip().splitlines()) <= 70

    with pytest.raises(AssertionError, match="is faulty on planted"):
        wb.assert_fixed(inv.folder, device)
    wb.assert_fixed(inv.folder, planted_device())

    plugin = inv.folder.parent.joinpath(device.partition("plugin=")[2])
    plugin.write_text("raise RuntimeError('the driver is gone')")
    assert subprocess.run([sys.executable, inv.folder / "repro.py"], capture_output=True).returncode == 3


def test_real_values_are_saved_only_when_asked(investigate, planted_device):
    x = torch.randn(6, 8)
    x[2, 3] = 0.123456
    device = planted_device(dict(effect="zero", op="tanh", when="(call.args[0] == 0.123456).any()"))
    inv = investigate(torch.nn.Tanh(), (x,), device, runs=6, probes=["reduce"])

    assert "No random tensors" in answer(inv, "reproduce")[1]
    assert not list(inv.folder.glob("repro*"))
    wb.probe(inv, "reduce", real_values=True, progress=False)
    assert sorted(path.name for path in inv.folder.glob("repro*")) == ["repro.py", "repro_data.pt"]


def test_pins_by_type_by_module_and_by_search(investigate, planted_device, mlp):
    inv = investigate(*mlp, planted_device(dict(effect="roll", op="gelu", module="blocks.1.act")), runs=6, probes=())

    def heals(words, **chosen):
        return answer(wb.probe(inv, "pin", progress=False, **chosen), words)

    assert heals("pinning gelu", ops=["gelu"])[0] == "confirmed"
    assert heals("pinning blocks.0", modules=["blocks.0"])[0] == "ruled out"
    assert heals("a few operators") == (
        "confirmed",
        "The smallest set that heals it: aten.gelu.default in blocks.1.act.",
    )
    with pytest.raises(wb.InputError, match="Nothing in model matches 'conv2d'"):
        heals("", ops=["conv2d"])


def test_searches_a_vendors_own_switches(investigate, planted_device, mlp):
    device = planted_device(dict(effect="roll", op="addmm", unless_set="VENDOR_OP_addmm"))
    inv = investigate(*mlp, device + ",switches=VENDOR_OP_{op}=safe", runs=6, probes=["switches"])

    assert select(inv, Workaround)[0].code == "export VENDOR_OP_addmm=safe"


@pytest.mark.parametrize(
    ("model", "x", "fault"),
    [
        (torch.nn.Tanh(), torch.randn(5, 10)[:, ::2], dict(op="tanh", when="not call.args[0].is_contiguous()")),
        (torch.nn.RMSNorm(8), torch.randn(4, 8) * 1e-4, dict(op="rsqrt", when="call.args[0].max() < 1e-6")),
    ],
    ids=["an input with gaps", "a default that follows the dtype"],
)
def test_a_reproducer_keeps_what_a_plain_move_or_cast_would_change(investigate, planted_device, model, x, fault):
    inv = investigate(model, (x,), planted_device(dict(effect="scale", **fault)), runs=1, probes=["reduce"])

    assert (inv.folder / "repro.py").exists()
