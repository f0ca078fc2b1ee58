import torch
from safetensors.torch import load_file
from torch import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        return self.gain.abs() * nn.functional.linear(x, self.weight * 0.25), self.gain.exp()


def test_the_folder_holds_no_weight_and_nothing_computed_from_weights_alone(investigate, planted_device):
    model, device = Scaled(), planted_device(dict(effect="zero_last_row", op="mul"))
    inv = investigate(model, (torch.randn(4, 8),), device, runs=1, probes=["locate"])

    saved = torch.cat([load_file(path)["tensor"].flatten().float() for path in inv.folder.glob("tensors/*")])
    assert inv.culprit.op == "aten.mul.Tensor" and inv.table("layers").tensor.any()
    for private in (model.weight * 0.25, model.gain.abs(), model.gain.exp()):
        assert not torch.isin(private, saved).any()
