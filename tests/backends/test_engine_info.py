"""What engines declare of themselves, and the places that read it."""

import pytest

from workbench.backends.spec import is_harmless, parse_spec
from workbench.environment.collect import package_versions, relevant_variables


@pytest.mark.parametrize(
    "text",
    ["cpu", "cuda:1,tf32=False,dtype=float16", "inductor,on=cuda:0", "vulkan,device=gpu", "executorch-xnnpack"],
)
def test_a_saved_spec_that_names_nothing_outside_is_harmless(text):
    assert is_harmless(text)


@pytest.mark.parametrize(
    "text",
    ["cpu,plugin=evil", "cpu,python=sh", "cpu,env.A=1", "flagos:0", "executorch,runner=sh", "recorded", "cpu\n", "a"],
)
def test_any_other_saved_spec_is_not(text):
    assert not is_harmless(text)


def test_an_engines_packages_and_variables_are_listed_for_it_alone(monkeypatch):
    monkeypatch.setenv("ORT_LOG", "1")
    onnxruntime, cpu = [parse_spec("onnxruntime").info], [parse_spec("cpu").info]

    assert package_versions(onnxruntime).keys() - package_versions(cpu) >= {"onnxruntime", "onnxruntime-ep-webgpu"}
    assert "ORT_LOG" in relevant_variables(onnxruntime).keys() - relevant_variables(cpu)
