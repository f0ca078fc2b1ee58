import torch
from torch import nn

from workbench.execution.packing.pickling import pack, pack_case
from workbench.worker.models import unpickle
from workbench.worker.protocol.blobs import Blobs


def test_a_module_with_a_normalised_weight_travels_with_its_parametrization(tmp_path):
    model, x = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3))), torch.randn(1, 2, 5)
    blobs = Blobs(tmp_path)

    copy = unpickle(pack(model, blobs), blobs)

    assert torch.equal(copy(x), model(x))
    assert copy.state_dict().keys() == model.state_dict().keys()


def test_a_copy_of_the_model_does_not_grow_with_the_values_of_its_samples(tmp_path):
    samples = [((torch.randn(4),), {"scale": 2}) for _ in range(3)]

    pickled = pack_case({"model": nn.ReLU()}, samples, Blobs(tmp_path))

    assert [file.name for file in tmp_path.iterdir()] == [pickled.name]
