"""The calls of a decode step, back to back."""

import pytest
import torch

from ops.decode_layer import DecodeLayer
from ops.harness import captured

SIZES = [(1, "dense"), (3, "fp8"), (20, "dense")]


@pytest.mark.sanitize
@pytest.mark.parametrize(("tokens", "format"), SIZES)
def test_each_call_reads_what_the_last_one_wrote(device, tokens, format):
    layer = DecodeLayer(device, tokens, format, hidden=512 if device == "cuda" else 128)
    layer.run()
    layer.check()


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "format"), SIZES)
def test_a_graph_replays_with_new_inputs_positions_and_lengths(tokens, format):
    layer = DecodeLayer("cuda", tokens, format)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    layer.run()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    graph = captured(layer.run)
    for _ in range(3):
        layer.x.copy_(layer.x.roll(1, 1))
        layer.attention["positions"] //= 2
        layer.attention["kv_lens"] //= 2
        graph.replay()
        layer.check()
