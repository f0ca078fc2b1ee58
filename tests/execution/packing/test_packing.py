import torch
from torch import nn

from workbench.execution.packing.pickling import pack
from workbench.worker.models import unpickle
from workbench.worker.protocol.blobs import Blobs


def test_a_module_with_a_normalised_weight_travels_with_its_parametrization(tmp_path):
    model, x = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3))), torch.randn(1, 2, 5)
    blobs = Blobs(tmp_path)

    copy = unpickle(pack(model, blobs), blobs)

    assert torch.equal(copy(x), model(x))
    assert copy.state_dict().keys() == model.state_dict().keys()
