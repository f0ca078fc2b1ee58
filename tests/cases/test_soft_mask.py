import pytest


@pytest.mark.parametrize(("divisor", "verdict"), [(9, "faulty"), (None, "healthy")])
def test_xnnpack_in_executorch_1_6_0_ignores_the_divisor(investigate, divisor, verdict):
    inv = investigate("soft-mask", backend="executorch-xnnpack", settings={"divisor": divisor}, runs=1, probes=())

    assert inv.verdict == verdict
