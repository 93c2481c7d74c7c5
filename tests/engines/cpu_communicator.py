"""vLLM's CPU communicator, with the two collectives that data parallelism needs and that it lacks."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_gatherv(self, input_, dim=0, sizes=None):
        ranks = [None] * self.world_size
        torch.distributed.all_gather_object(ranks, [each.clone() for each in input_], self.device_group)
        return [torch.cat(parts, dim) for parts in zip(*ranks, strict=True)]

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        return self.all_reduce(input_.clone()).split(sizes, dim)[self.rank_in_group]
