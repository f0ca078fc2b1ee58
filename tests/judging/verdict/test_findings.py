import pytest

from workbench.graph.ir import Site
from workbench.judging.operators.check import Judgement
from workbench.judging.taps.operators import Suspect
from workbench.judging.verdict.findings import hidden
from workbench.results.records import Run


@pytest.mark.parametrize(
    ("second", "size"),
    [("wrong", "by up to 2%"), ("non-finite", "with NaN or infinity where the exact result is finite")],
)
def test_a_hidden_fault_is_told_by_its_worst_call(second, size):
    judgements = {
        Site("aten.mean.dim", "first"): Judgement("wrong", error=0.02),
        Site("aten.mean.dim", "second"): Judgement(second, error=0.0007),
    }
    suspects = {site: Suspect(site, None, judgement, "") for site, judgement in judgements.items()}

    finding = hidden([Run("vulkan", 0, 0, 0, 0, "model", "0", "ok", error=0.001)], suspects, (), None)

    assert finding.summary.startswith(f"Wrong on the inputs that it really got, {size}: ")
