"""What two models' log-probabilities say, summed a few tokens at a time."""

import dataclasses
import math
from collections.abc import Iterable

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Figures:
    tokens: int
    reference_perplexity: float
    other_perplexity: float
    perplexity_change: float
    """other / reference - 1."""
    perplexity_change_error: float
    """Its standard error, were the tokens independent. NaN for one token."""
    mean_kl: float
    """KL(reference || other), in nats."""
    max_kl: float
    top1_agreement: float


def figures(targets: Tensor, reference: Iterable[Tensor], other: Iterable[Tensor]) -> Figures:
    """The two give log-probabilities [some tokens, vocabulary] of all `targets`, cut at the same places."""
    sums, max_kl, done = torch.zeros(5, dtype=torch.float64), 0.0, 0
    for log_p, log_q in zip(reference, other, strict=True):
        wanted = targets[done : done + len(log_p), None].to(log_p.device, torch.int64)
        done += len(log_p)
        loss_p, loss_q = (-each.gather(1, wanted)[:, 0].double() for each in (log_p, log_q))
        p = log_p.exp()
        # Rounding may leave the sum just below 0.
        kl = (p * (log_p - log_q)).where(p > 0, 0).sum(1).clamp(min=0).double()
        agrees = (log_p.argmax(1) == log_q.argmax(1)).double()
        sums += torch.stack((loss_p, loss_q, (loss_q - loss_p).square(), kl, agrees)).sum(1).cpu()
        max_kl = max(max_kl, float(kl.max()))
    loss_p, loss_q, squared_change, kl, agrees = sums / done
    change = loss_q - loss_p
    error = ((squared_change - change.square()).clamp(min=0) / (done - 1)).sqrt() if done > 1 else math.nan
    return Figures(
        tokens=done,
        reference_perplexity=float(loss_p.exp()),
        other_perplexity=float(loss_q.exp()),
        perplexity_change=float(change.expm1()),
        perplexity_change_error=float(change.exp() * error),
        mean_kl=float(kl),
        max_kl=max_kl,
        top1_agreement=float(agrees),
    )
