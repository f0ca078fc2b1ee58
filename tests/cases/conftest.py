import pytest
import torch

from workbench.cases.case import samples_of, stages_of


@pytest.fixture
def run():
    """Feed a case's sample through its stages, and give what the last one returns."""

    @torch.no_grad()
    def run(case, sample=0):
        args, kwargs = samples_of(case.inputs)[sample]
        for stage in stages_of(case.model).values():
            output = stage(*args, **kwargs)
            args, kwargs = (output,), {}
        return output

    return run
