"""A few requests' steps, as vLLM's runners describe them to an attention back end."""

import itertools

import torch


class Step:
    """From each request's length before and after it. `requests` and `positions` are by token."""

    def __init__(self, before, after, device):
        # vLLM's runners put the short requests first.
        order = sorted(
            (new - old, i) for i, (old, new) in enumerate(zip(before, after, strict=True)) if new > old
        )
        self._counts, self._owners = (torch.tensor(each) for each in zip(*order, strict=True))
        self._after = after
        self.requests = self._owners.repeat_interleave(self._counts).to(device)
        self.positions = torch.cat([torch.arange(before[i], after[i]) for _, i in order]).to(device)

    def metadata(self, table, slots):
        from vllm.v1.attention.backend import CommonAttentionMetadata

        starts = torch.nn.functional.pad(self._counts.cumsum(0), (1, 0)).int()
        lengths = torch.tensor(self._after, dtype=torch.int32)[self._owners]
        return CommonAttentionMetadata(
            query_start_loc=starts.to(table.device),
            query_start_loc_cpu=starts,
            seq_lens=lengths.to(table.device),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(lengths),
            num_actual_tokens=len(self.positions),
            max_query_len=int(self._counts[-1]),
            max_seq_len=max(self._after),
            block_table_tensor=table[self._owners],
            slot_mapping=slots,
            positions=self.positions,
        )


def steps_to(lengths, device):
    """`lengths` has the tokens that each request has after each step."""
    pairs = itertools.pairwise(((0,) * len(lengths[0]), *lengths))
    return [Step(before, after, device) for before, after in pairs]
