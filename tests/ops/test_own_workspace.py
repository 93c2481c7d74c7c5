"""A call that is given no workspace takes one from PyTorch, and gives it back."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import turnout
from ops.attention_cases import ATTENTION, MLA, IndexerCase
from ops.cases import Case
from ops.linear_harness import LinearCase
from ops.rope_harness import Rope


class Allocations(TorchDispatchMode):
    """Records the size of each tensor of bytes, and refuses the first `failures`."""

    def __init__(self, failures=0):
        super().__init__()
        self.sizes, self.failures = [], failures

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.empty.memory_format and kwargs["dtype"] == torch.uint8:
            self.sizes += args[0]
            if len(self.sizes) <= self.failures:
                raise torch.OutOfMemoryError("no room")
        return function(*args, **kwargs)


@pytest.fixture(params=["moe", "linear", "mla", "rope_attention", "index_top_k"])
def operation(request, device):
    """A call, and its plan."""
    if request.param == "moe":
        problem = Case().build(device)
        return lambda: turnout.moe(*problem), turnout.explain(problem.experts, *problem.ids.shape)
    build = {
        "linear": LinearCase(tokens=9, step="norm").build,
        "mla": MLA.but(requests=((1, 2000),)).build,
        "rope_attention": functools.partial(Rope().attention, ATTENTION),
        "index_top_k": IndexerCase(requests=((1, 2000),)).build,
    }
    call = build[request.param](device)
    run, explain = (getattr(turnout, prefix + request.param) for prefix in ("", "explain_"))
    return lambda: run(**call), explain(**call)


def test_it_takes_what_the_plan_says(operation):
    run, plan = operation
    with Allocations() as seen:
        run()
    assert seen.sizes == [plan.workspace_bytes]


def test_running_out_of_memory_is_pytorchs_error(operation):
    run, _ = operation
    expected = run()
    with Allocations(failures=2), pytest.raises(torch.OutOfMemoryError, match="no room"):
        run()
    with Allocations(failures=1):
        assert torch.equal(run(), expected)
    assert expected.any()


@pytest.mark.gpu
def test_nothing_stays_allocated():
    problem = Case().build("cuda")
    before = torch.cuda.memory_allocated()
    turnout.moe(*problem)
    with pytest.raises(ValueError, match="gates has shape"):
        turnout.moe(*problem._replace(gates=problem.gates[:1]))
    assert torch.cuda.memory_allocated() == before
