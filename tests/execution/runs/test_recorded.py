import pytest

USUAL = "min=-50.0 max=50.0 mean=0.0 std=1.0"


@pytest.mark.parametrize(
    ("usual", "other", "kinds"),
    [
        (USUAL, "min=-50.0 max=2.0 mean=0.0 std=1.0", ["unstable"]),
        (USUAL, "min=-50.0 max=50.0 mean=0.0 std=2.0", ["unstable"]),
        (USUAL, "min=-48.5 max=52.0 mean=0.1 std=1.1", []),
        ("min=-0.1 max=0.1 mean=0.0 std=0.0", "min=-0.1 max=0.2 mean=0.1 std=0.1", []),  # as printing can round them
    ],
)
def test_statistics_that_differ_grossly_between_runs_are_unstable(investigate, tmp_path, usual, other, kinds):
    (log := tmp_path / "app.log").write_text("".join(f"decoder {line}\n" for line in (usual, other, usual)))

    inv = investigate(backend=f"recorded,path={log}")

    assert [finding.kind for finding in inv.findings] == kinds
    assert inv.verdict == ("faulty" if kinds else "inconclusive")
