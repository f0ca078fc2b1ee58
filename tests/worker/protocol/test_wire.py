import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.graph.ir import Site
from workbench.numerics.layout import Layout
from workbench.worker.engine import EngineCommands
from workbench.worker.instruments import Instruments, Poison
from workbench.worker.protocol import wire
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.messages import command

VIEWS = [
    lambda t: t,
    lambda t: t.permute(2, 0, 1),
    lambda t: t[:, 1:, ::2],
    lambda t: t[:1].expand(5, -1, -1),
    lambda t: t[:0],
    lambda t: t[1, 1, 1],
]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(view=st.sampled_from(VIEWS), dtype=st.sampled_from(DTYPES))
def test_a_tensor_keeps_its_values_and_strides_on_the_wire_and_on_disk(tmp_path_factory, view, dtype):
    tensor, buffer = view(torch.arange(24).view(2, 3, 4).to(dtype)), io.BytesIO()
    wire.write({"nested": [tensor, "text"]}, buffer.write)
    buffer.seek(0)
    blobs = Blobs(tmp_path_factory.mktemp("blobs"))

    for copy in (wire.read(buffer.readinto)["nested"][0], blobs.get(blobs.put(tensor))):
        torch.testing.assert_close(copy, tensor, check_stride=True, rtol=0, atol=0)


def test_a_command_arrives_with_the_types_that_it_was_sent_with():
    poison = Poison(1.5, {"aten.gelu.default": [Layout.dense([2, 3], torch.bfloat16)]})
    sent = command(
        EngineCommands.run, "key", (), Instruments(pins=(Site("aten.gelu.default", "act"),), poison=poison), keep=True
    )
    buffer = io.BytesIO()
    wire.write(sent, buffer.write)
    assert wire.read(io.BytesIO(buffer.getvalue()).readinto) == sent


def test_a_message_that_breaks_off_is_an_end_of_file():
    buffer = io.BytesIO()
    wire.write(torch.ones(8), buffer.write)
    with pytest.raises(EOFError):
        wire.read(io.BytesIO(buffer.getvalue()[:-1]).readinto)


def test_writing_to_a_mapped_weight_leaves_the_next_worker_its_values(tmp_path):
    blobs = Blobs(tmp_path)
    key = blobs.put(torch.ones(8))
    blobs.get(key).zero_()
    assert blobs.get(key).sum() == 8
