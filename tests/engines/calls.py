"""What the tests of both engines share."""

import pytest
import torch
from torch.nn.functional import pad

import oracle
from ops.harness import POISON, captured

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def _tensors(result):
    return [each for each in (result if isinstance(result, tuple) else (result,)) if each is not None]


def replayed(call, device):
    """`call` as a server runs it. On a GPU each call replays one graph, after an eager call gave the same."""
    if device == "cpu":
        return call
    graphs, results = [], []

    def replay():
        eager = [each.clone() for each in _tensors(call())]
        if not graphs:
            graphs.append(captured(lambda: results.append(call())))
        for each in _tensors(results[0]):
            each.copy_(torch.full_like(each, POISON, dtype=torch.uint8).to(each.dtype))
        graphs[0].replay()
        for actual, expected in zip(_tensors(results[0]), eager, strict=True):
            torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
        return results[0]

    return replay


def as_served(call, device):
    return replayed(call, device)()


def assert_rows_close(actual, expected, limit):
    assert actual.shape == expected.shape
    assert expected.norm() > 0
    error = oracle.row_errors(actual.flatten(1), expected.flatten(1).to(actual.device)).max()
    assert error <= limit, f"a row's error is {error:.3g}; expected at most {limit}"


def zero_padded(weight, rows, columns, halves=1):
    """The `values` and `scales` of an MXFP4 weight, with each half filled with zeros to [rows, columns]."""

    def filled(tensor, width):
        parts = tensor.unflatten(1, (halves, -1))
        return pad(parts, (0, width - parts.shape[3], 0, rows - parts.shape[2])).flatten(1, 2)

    return filled(weight.values.flatten(2), columns // 2), filled(weight.scales, columns // 32)


def flat_pages(call):
    """A call's pages as AITER lists them: kv_indptr, kv_indices with room to spare, kv_last_page_lens."""
    page_size, kv_lens = call["cache"].shape[1], call["kv_lens"]
    counts = (kv_lens + page_size - 1) // page_size
    pages = [row[:count] for row, count in zip(call["block_table"], counts.tolist(), strict=True)]
    indptr = pad(counts.cumsum(0), (1, 0)).int()
    return indptr, torch.cat([*pages, kv_lens.new_zeros(1000)]), (kv_lens - 1) % page_size + 1


def index_pages(call, preshuffle):
    """An indexer call's cache as vLLM's kernel for ROCm writes it: uint8 [pages, page_size, 1, dim + 4]."""
    pages, page_size, dim = call["cache"].shape
    token = torch.arange(page_size, device=call["q"].device)[:, None]
    byte = torch.arange(dim, device=call["q"].device)
    offsets = token * dim + byte
    if preshuffle:
        offsets = token // 16 * 16 * dim + byte // 16 * 256 + token % 16 * 16 + byte % 16
    keys = call["cache"].view(torch.uint8).flatten(1)
    keys = torch.empty_like(keys).index_copy_(1, offsets.flatten(), keys)
    return torch.cat((keys, call["scales"].view(torch.uint8)), 1).view(pages, page_size, 1, dim + 4)


def assert_scores_close(actual, expected):
    assert expected.isfinite().any()
    torch.testing.assert_close(
        actual.double(), expected, rtol=1e-3, atol=1e-3 * expected.nan_to_num(0, 0, 0).std()
    )
