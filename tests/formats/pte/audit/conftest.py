"""A few tiny real `.pte` files, exported once."""

from collections import OrderedDict

import pytest
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.vulkan.patterns import fusable_patterns
from executorch.backends.vulkan.serialization.vulkan_graph_schema import VkStorageType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_


class Mixed(nn.Module):
    def forward(self, ids, x, count):
        return torch.cat([x, x]) * count, ids + ids


class Activation(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x, approximate="tanh")


class Cast(nn.Module):
    def forward(self, x):
        return x.half().relu()


def linear_8da4w(rows, dtype, scale_dtype=None):
    # The layer needs a name: the Vulkan passes fail on a weight called "0.weight".
    model = nn.Sequential(OrderedDict(fc=nn.Linear(64, 16, bias=False))).to(dtype)
    config = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=PerGroup(32), weight_scale_dtype=scale_dtype
    )
    quantize_(model, config)
    return torch.export.export(model, (torch.ones(rows, 64, dtype=dtype),))


def convolution(memory_format=torch.contiguous_format):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Sigmoid())
    return torch.export.export(model, (torch.ones(1, 3, 8, 8).contiguous(memory_format=memory_format),))


def vulkan(**options):
    return VulkanPartitioner(options)


@pytest.fixture(scope="session")
def ptes(tmp_path_factory):
    """Paths by name. Each method of a file is one scenario."""
    torch.manual_seed(0)
    rows = torch.export.Dim("rows", max=7)
    mixed = (torch.ones(3, dtype=torch.int64), torch.ones(2, 5), 3)
    files = {
        "linears": {
            "fp32_scales": (linear_8da4w(4, torch.float16, torch.float32), vulkan()),
            "fp16_32_rows": (linear_8da4w(32, torch.float16), vulkan()),
            "fp16_33_rows": (linear_8da4w(33, torch.float16), vulkan()),
            "fp32_64_rows": (linear_8da4w(64, torch.float32), vulkan()),
            "fp32_65_rows": (linear_8da4w(65, torch.float32), vulkan()),
        },
        "split": {
            "forward": (convolution(), VulkanPartitioner(operator_blocklist=[ops.edge.aten.gelu.default])),
            "tanh": (
                torch.export.export(Activation(), (torch.ones(2, 4),)),
                # No tensor fits so small a texture, so they go into buffers.
                vulkan(texture_limits=(1, 1, 1)),
            ),
        },
        "gelu": {"forward": (convolution(), vulkan())},
        "forced": {"forward": (convolution(), vulkan(force_fp16=True))},
        "cast": {
            "forward": (
                torch.export.export(Cast(), (torch.ones(2, 4),)),
                vulkan(),
            )
        },
        "channels_last": {
            "forward": (convolution(torch.channels_last), vulkan(storage_type_override=VkStorageType.BUFFER))
        },
        "xnnpack": {"forward": (linear_8da4w(100, torch.float32), XnnpackPartitioner())},
        "portable": {"mix": (torch.export.export(Mixed(), mixed, dynamic_shapes=(None, {0: rows}, None)), None)},
    }
    folder = tmp_path_factory.mktemp("ptes")
    with pytest.MonkeyPatch.context() as patch:
        # Each Vulkan lowering otherwise spends seconds exporting RoPE patterns, which none of these models has.
        for pattern in fusable_patterns.values():
            if pattern.get_graphs_fn:
                patch.setattr(pattern, "get_graphs_fn", list)
        for name, methods in files.items():
            programs = {method: program for method, (program, _) in methods.items()}
            partitioners = {method: [part] if part else [] for method, (_, part) in methods.items()}
            lowered = to_edge_transform_and_lower(programs, partitioner=partitioners)
            (folder / f"{name}.pte").write_bytes(lowered.to_executorch().buffer)
    return {name: folder / f"{name}.pte" for name in files}


@pytest.fixture
def edited(ptes, tmp_path):
    """Copy a file with one run of bytes replaced by another of the same length."""

    def edit(name, old, new):
        data = ptes[name].read_bytes()
        assert old in data and len(old) == len(new)
        path = tmp_path / f"{name}.pte"
        path.write_bytes(data.replace(old, new))
        return path

    return edit
