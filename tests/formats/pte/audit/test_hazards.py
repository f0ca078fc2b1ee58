"""Each hazard is flagged, and its healthy twin is not."""

import pytest

from workbench.cli.main import main
from workbench.formats.pte.audit import audit


def hazards_of(path, method="forward"):
    return [hazard for hazard in audit(path).hazards if hazard.method == method]


def test_fp32_scales_in_an_fp16_graph_are_flagged_and_fp16_scales_are_not(ptes):
    (hazard,) = hazards_of(ptes["linears"], "fp32_scales")

    assert (hazard.kind, hazard.operator) == ("scale-dtype", "et_vk.linear_dq8ca_q4gsw.default")
    assert "float32 weight scales in a float16 graph" in hazard.summary
    assert hazards_of(ptes["linears"], "fp16_32_rows") == []


@pytest.mark.parametrize(("dtype", "most_rows"), [("fp16", 32), ("fp32", 64)])
def test_the_scratch_buffer_is_flagged_from_the_first_row_that_does_not_fit(ptes, dtype, most_rows):
    (hazard,) = hazards_of(ptes["linears"], f"{dtype}_{most_rows + 1}_rows")

    assert hazard.kind == "scratch-overflow"
    assert f"M={most_rows + 1} rows with K=64" in hazard.summary
    assert f"at most {most_rows} rows" in hazard.advice
    assert hazards_of(ptes["linears"], f"{dtype}_{most_rows}_rows") == []


def test_the_same_long_layer_is_quiet_on_xnnpack(ptes):
    assert hazards_of(ptes["xnnpack"]) == []


def test_force_fp16_is_flagged_and_a_cast_in_the_model_is_not(ptes):
    assert [hazard.kind for hazard in hazards_of(ptes["forced"])] == ["forced-fp16"]
    assert hazards_of(ptes["cast"]) == []
    assert ["VulkanBackend", "float32, float16"] in audit(ptes["cast"]).operators[["runs_on", "dtypes"]].values.tolist()


def test_a_channels_last_export_is_a_hazard_and_a_contiguous_image_only_a_note(ptes):
    kinds = {hazard.kind for hazard in hazards_of(ptes["channels_last"])}
    contiguous = audit(ptes["split"])

    assert {"channels-last-input", "vulkan-dim-order"} <= kinds
    assert contiguous.hazards == ()
    assert [note.split(".")[0] for note in contiguous.notes] == ["Input 0 of forward must be contiguous"]


def test_exact_gelu_is_flagged_on_vulkan_but_not_on_the_cpu_or_when_tanh_was_asked_for(ptes):
    assert "tanh-gelu" in {hazard.kind for hazard in hazards_of(ptes["channels_last"])}
    assert hazards_of(ptes["split"], "forward") == []
    assert hazards_of(ptes["split"], "tanh") == []


@pytest.mark.parametrize(
    ("name", "kind", "has_it", "lacks_it"),
    [
        ("linears", "scratch-overflow", "1.4.1", "1.5.0"),
        ("linears", "scratch-overflow", "1.5.0a0", "1.10.0"),
        ("channels_last", "tanh-gelu", "1.5.1", "1.6.0+cpu"),
    ],
)
def test_a_hazard_is_named_only_for_the_releases_that_have_it(ptes, name, kind, has_it, lacks_it):
    old, new = audit(ptes[name], release=has_it), audit(ptes[name], release=lacks_it)

    assert {hazard.kind for hazard in old.hazards} - {hazard.kind for hazard in new.hazards} == {kind}
    assert new.notes[0].startswith(f"{kind} does not apply to {lacks_it}.")


def test_a_release_that_was_not_checked_is_not_cleared(ptes):
    (hazard,) = audit(ptes["linears"], release="1.6.0").hazards

    assert (hazard.kind, hazard.fixed_in) == ("scale-dtype", None)
    assert hazard.releases == "In ExecuTorch up to 1.4.1; later releases have not been checked."


def test_the_exit_status_follows_the_release(ptes, capsys):
    command = ["audit", str(ptes["gelu"])]

    assert main(command) == 1
    assert "In ExecuTorch up to 1.5.1; fixed in 1.6.0." in capsys.readouterr().out
    assert main([*command, "--release", "1.6.0"]) == 0
    assert "No known hazard on ExecuTorch 1.6.0." in capsys.readouterr().out
    assert main([*command, "--release", "newest"]) == 2
