"""The bookkeeping that vLLM's CPU model runner leaves to compiled operators, for greedy decoding.

`slots` gives each request of the batch its row in the runner's tables, and `starts` its first token.
"""

import torch


def _requests(slots, starts):
    return zip(slots.tolist(), starts.tolist(), starts[1:].tolist(), strict=False)


def gather_block_table_cpu(table, out, slots, counts, rows):
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


def compute_slot_mapping_cpu(table, out, slots, starts, positions, block, is_enabled, padding):
    out.fill_(padding)
    for slot, start, end in _requests(slots, starts) if is_enabled else ():
        out[start:end] = table[slot, positions[start:end] // block] * block + positions[start:end] % block


def prepare_prefill_inputs_cpu(ids, lookahead, slots, starts, history, prompt_lengths, computed):
    for slot, start, end in _requests(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            ids[start:end] = history[slot, computed[slot] :][: end - start]


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (slot, start, end) in enumerate(_requests(slots, starts)):
        positions[start:end] = computed[slot] + torch.arange(end - start)
        lengths[row] = computed[slot] + end - start


def combine_sampled_and_draft_tokens_cpu(ids, slots, sampled, starts, lengths, prompt_lengths, *_):
    for row, (slot, _, end) in enumerate(_requests(slots, starts)):
        if lengths[row] > prompt_lengths[slot]:
            ids[end - 1] = sampled[slot]
    return starts[1 : len(slots) + 1].long() - 1


def gumbel_sample_cpu(logits, slots, temperatures, *_):
    """It ignores the requests' seeds."""
    noise = -torch.empty(logits.shape).exponential_().log()
    return (logits + noise * (temperatures[slots, None] > 0)).argmax(1)


def post_update_cpu(slots, computed, last, bins, sampled, counts, rejected, starts, history, totals):
    for row, (slot, start, end) in enumerate(_requests(slots, starts)):
        computed[slot] += end - start
        if counts[row]:
            last[slot] = history[slot, totals[slot]] = sampled[row, 0]
            totals[slot] += 1


def install():
    for name, function in globals().items():
        if name.endswith("_cpu"):
            setattr(torch.ops._C, name, function)
