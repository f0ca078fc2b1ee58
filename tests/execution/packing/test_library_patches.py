import torch
from transformers.models.llama import modeling_llama

from workbench.execution.packing.library_patches import library_patches
from workbench.execution.packing.pickling import pack_case
from workbench.worker.models import unpickle
from workbench.worker.protocol.blobs import Blobs

KINDS = {modeling_llama.LlamaAttention, modeling_llama.LlamaRMSNorm}


def test_a_library_as_it_is_installed_has_no_patches():
    assert library_patches(KINDS) == []


def test_patched_functions_and_methods_travel_with_the_model(monkeypatch, tmp_path):
    with monkeypatch.context() as patches:
        patches.setattr(modeling_llama, "rotate_half", lambda x: "fused")
        patches.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: "fused")
        pickled = pack_case({"model": modeling_llama.LlamaRMSNorm(4)}, [], blobs := Blobs(tmp_path))
    for owner, name in ((modeling_llama, "rotate_half"), (modeling_llama.LlamaRMSNorm, "forward")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # It is put back after the test.

    stages, _ = unpickle(pickled, blobs)

    assert stages["model"](torch.ones(4)) == modeling_llama.rotate_half(torch.ones(4)) == "fused"
