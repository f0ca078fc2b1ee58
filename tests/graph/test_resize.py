import torch

from workbench.graph.flat import Flat
from workbench.graph.resize import dimensions
from workbench.graph.tracing.trace import trace


class FlashAttention(torch.nn.Module):
    def forward(self, query, key, value):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]


def test_the_search_for_sizes_leaves_out_those_that_would_kill_the_process():
    graph, _ = trace(Flat(FlashAttention()), tuple(torch.randn(3, 1, 2, 5, 8)))

    assert "head_size" in [dimension.name for dimension in dimensions(graph)]
