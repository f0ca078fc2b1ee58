def test_it_is_healthy_on_xnnpack_without_the_divisor(investigate):
    """The starter notebook's test has the fault."""
    inv = investigate("soft-mask", backend="executorch-xnnpack", settings={"divisor": None}, runs=1, probes=())

    assert inv.verdict == "healthy"
