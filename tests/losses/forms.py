"""Losses as people write them. Each takes the network `m`, its scores `s` and the batch `b`."""

import math

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.losses.in_turn import CLASSES, STEPS

BY_CLASS = torch.tensor([0.5, 1.0, 2.5], dtype=torch.float64)
TEMPERATURE = 0.25


def errors(s, b):
    return (s - b["y"]).square().sum(-1)


def masked(s, b, key="mask"):
    return (errors(s, b) * b[key]).sum() / b[key].sum()


def by_token(s, b, **options):
    return F.cross_entropy(s.reshape(-1, CLASSES), b["tokens"].reshape(-1), **options)


def dice(s, b, dims):
    predicted, wanted = s.sigmoid(), (b["y"] > 0).double()
    overlap = (predicted * wanted).sum(dims)
    return 1 - ((2 * overlap + 1) / (predicted.sum(dims) + wanted.sum(dims) + 1)).mean()


def balance(m, s, b):
    """That of a mixture of experts."""
    gates = s.flatten(0, 1).softmax(-1)
    chosen = gates.argmax(-1)
    load = torch.zeros(CLASSES, dtype=s.dtype, device=s.device).scatter_add_(0, chosen, torch.ones_like(gates[:, 0]))
    return CLASSES * torch.dot(load / len(gates), gates.mean(0))


def in_slots(m, s, b):
    terms = torch.zeros(2, dtype=s.dtype, device=s.device)
    terms[0] += masked(s, b)
    terms[1] = by_token(s, b)
    terms[1] *= 0.5
    return terms.sum()


def in_place(m, s, b):
    loss = masked(s, b)
    loss += by_token(s, b)
    loss /= 2
    return loss


def over_samples(m, s, b):
    total = 0
    for own, mask in zip(errors(s, b), b["mask"], strict=True):
        total = total + own[mask].mean()
    return total


def over_steps(m, s, b):
    sums = [F.cross_entropy(s[:, step], b["tokens"][:, step], reduction="sum") for step in range(STEPS)]
    return sum(sums) / b["mask"].sum()


def by_python_count(m, s, b):
    chosen = s[b["mask"]]
    count = sum(len(row[row]) for row in b["mask"])
    return chosen.square().sum() / count


def gradient_penalty(m, s, b):
    x = b["x"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(m(x).sum(), x, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().sum() + masked(s, b)


def adversarial(m, s, b):
    x = b["x"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(by_token(m(x), b), x)
    return masked(m(b["x"] + 0.1 * slope.sign()), b)


def two_views(m, s, b):
    first, second = m(torch.cat([b["x"], -b["x"]])).chunk(2)
    return (first - second).square().sum()


def packed(m, s, b):
    lengths = b["mask"].sum(1).cpu()
    sequences = torch.nn.utils.rnn.pack_padded_sequence(s, lengths, batch_first=True, enforce_sorted=False)
    return sequences.data.square().mean()


def matched_pairs(m, s, b):
    return torch.cdist(s[:, 0], b["y"][:, 0]).diag().sum()


def scaled_mask(m, s, b):
    mask = b["mask"].double()
    mask /= mask.mean()
    return (errors(s, b) * mask).mean()


class SquaredSum(torch.autograd.Function):
    @staticmethod
    def forward(context, scores):
        context.save_for_backward(scores)
        return scores.square().sum()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


EXACT = {
    "a mean": lambda m, s, b: F.mse_loss(s, b["y"]),
    "a sum": lambda m, s, b: errors(s, b).sum(),
    "half a sum": lambda m, s, b: F.l1_loss(s, b["y"], reduction="sum") / 2,
    "a sum times a setting": lambda m, s, b: TEMPERATURE * errors(s, b).sum() / len(s),
    "a sum by a setting": lambda m, s, b: errors(s, b).sum() / TEMPERATURE,
    "a sum by the length": lambda m, s, b: errors(s, b).sum() / len(s),
    "a sum by twice the length": lambda m, s, b: errors(s, b).sum() / (2 * s.shape[0]),
    "a sum times the inverse length": lambda m, s, b: (1 / s.size(0)) * errors(s, b).sum(),
    "a sum in percent": lambda m, s, b: errors(s, b).sum().mul_(100.0 / len(s)),
    "a sum by its elements": lambda m, s, b: s.abs().sum() / s.numel(),
    "rows by the length": lambda m, s, b: (errors(s, b) / len(s)).sum(),
    "equal weights": lambda m, s, b: (
        torch.full((len(s),), 1 / len(s), dtype=s.dtype, device=s.device) @ errors(s, b).sum(1)
    ),
    "ones by the length": lambda m, s, b: (errors(s, b).sum(1) * (s.new_ones(len(s)) / len(s))).sum(),
    "masked": lambda m, s, b: masked(s, b),
    "masked where a rank has nothing": lambda m, s, b: masked(s, b, "rare"),
    "indexed where a rank has nothing": lambda m, s, b: errors(s, b)[b["rare"]].mean(),
    "by a count that was read": lambda m, s, b: (errors(s, b) * b["mask"]).sum() / b["mask"].sum().item(),
    "by a count with a floor": lambda m, s, b: errors(s, b).sum() / max(1, b["rare"].sum()),
    "by a number with a floor": lambda m, s, b: errors(s, b).sum() / max(int(b["rare"].sum()), 1),
    "by what is not masked": lambda m, s, b: errors(s, b).sum() / (b["rare"].numel() - b["rare"].sum()),
    "by a count made in Python": by_python_count,
    "weights that add up to one": lambda m, s, b: (errors(s, b).mean(1) * (b["worth"] / b["worth"].sum())).sum(),
    "a mask that averages to one": scaled_mask,
    "tokens": lambda m, s, b: by_token(s, b),
    "tokens with weights and smoothing": lambda m, s, b: by_token(
        s, b, weight=BY_CLASS.to(s.device), label_smoothing=0.1
    ),
    "picked by label": lambda m, s, b: -s[:, 0].log_softmax(1)[torch.arange(len(s)), b["label"]].sum(),
    "time first": lambda m, s, b: (errors(s, b).T * b["mask"].T).sum(1).sum() / b["mask"].sum(),
    "a mean by batch": lambda m, s, b: F.kl_div(s.log_softmax(2), b["y"].softmax(2), reduction="batchmean"),
    "several divisors": lambda m, s, b: by_token(s, b) + 0.3 * masked(s, b) - s.tanh().sum() / 10,
    "stacked": lambda m, s, b: torch.stack([by_token(s, b), masked(s, b)]).mean(),
    "in slots": in_slots,
    "in place": in_place,
    "learned factors": lambda m, s, b: m.gains[0].exp() * masked(s, b) + m.gains[1].exp() * by_token(s, b),
    "a penalty": lambda m, s, b: errors(s, b).sum() + 0.1 * sum(p.square().sum() for p in m.parameters()),
    "a root": lambda m, s, b: masked(s, b).sqrt(),
    "by its own value": lambda m, s, b: (loss := masked(s, b)) / loss.item() + loss / loss.detach().sqrt(),
    "Dice of the batch": lambda m, s, b: dice(s, b, (0, 1, 2)),
    "Dice by class": lambda m, s, b: dice(s, b, (0, 1)),
    "Dice by sample": lambda m, s, b: dice(s, b, (1, 2)),
    "a balance of experts": balance,
    "norms": lambda m, s, b: torch.norm(s - b["y"]) / torch.linalg.vector_norm(b["y"], ord=1),
    "a spread": lambda m, s, b: (1 - s[:, 0].std(0)).square().mean() + s.var(unbiased=False),
    "the worst": lambda m, s, b: errors(s, b).max() - errors(s, b).min(0).values.sum(),
    "a soft maximum": lambda m, s, b: errors(s, b).logsumexp((0, 1)),
    "a product over the batch": lambda m, s, b: torch.einsum("btc,btd->cd", s, b["y"]).square().mean(),
    "a loop that adds": over_samples,
    "a loop that averages": lambda m, s, b: over_samples(m, s, b) / len(s),
    "a loop that stacks": lambda m, s, b: torch.stack([row.abs().mean() for row in s]).sum(),
    "a loop over steps": over_steps,
    "a gradient penalty": gradient_penalty,
    "an adversarial step": adversarial,
    "two views in one batch": two_views,
    "packed sequences": packed,
    "the diagonal of all pairs": matched_pairs,
    "in a checkpoint": lambda m, s, b: checkpoint(lambda s: masked(s, b) + s.var(), s, use_reentrant=False),
    "in a custom function": lambda m, s, b: SquaredSum.apply(s),
}


def contrastive(s):
    return F.cross_entropy(s[:, 0] @ s[:, 1].T, torch.arange(len(s)))


def weights_from_numpy(m, s, b):
    counts = np.bincount(b["label"].numpy(), minlength=CLASSES)
    return F.cross_entropy(s[:, 0], b["label"], weight=torch.from_numpy(1 / (counts + 1.0)))


def through_a_view(m, s, b):
    targets = b["y"].clone()
    first = targets[:, 0]
    first -= first.mean(0)
    return F.mse_loss(s, targets)


RELATING = {
    "contrastive": lambda m, s, b: contrastive(s),
    "rolled negatives": lambda m, s, b: (s - s.roll(1, 0)).square().mean(),
    "negatives by index": lambda m, s, b: (s * s[(torch.arange(len(s)) + 1) % len(s)]).mean(),
    "negatives by a list": lambda m, s, b: F.triplet_margin_loss(s[:, 0], s[:, 1], s[[-1, *range(len(s) - 1)], 2]),
    "negatives beside the anchors": lambda m, s, b: torch.cat([s, s[b["worth"].argsort()]], 2).prod(2).mean(),
    "the hardest negatives": lambda m, s, b: (s * s[torch.cdist(s[:, 0], s[:, 1]).argmax(1)]).mean(),
    "negatives by two slices": lambda m, s, b: (s * torch.cat([b["y"][1:], b["y"][:1]])).mean(),
    "neighbours": lambda m, s, b: (s[1:] - s[:-1]).square().mean(),
    "the first as an anchor": lambda m, s, b: (s - s[0]).square().mean(),
    "centred": lambda m, s, b: ((s - s.mean(0)) * b["y"]).square().mean(),
    "by the largest as a number": lambda m, s, b: (s / b["y"].max().item()).exp().mean(),
    "a softmax over samples": lambda m, s, b: (s.softmax(0) * b["y"]).sum(),
    "the median": lambda m, s, b: errors(s, b).median(),
    "the hardest two": lambda m, s, b: errors(s, b).sum(1).topk(2).values.mean(),
    "weighted by rank": lambda m, s, b: (errors(s, b).sum(1).sort().values * torch.linspace(1, 2, len(s))).mean(),
    "weighted by place": lambda m, s, b: (errors(s, b).sum(1) * torch.linspace(1, 2, len(s))).mean(),
    "normalised": lambda m, s, b: F.batch_norm(s[:, 0], None, None, training=True).mul(b["y"][:, 0]).mean(),
    "attention over samples": lambda m, s, b: F.scaled_dot_product_attention(*[s.transpose(0, 1)] * 3).square().mean(),
    "written through a view": through_a_view,
}

DOUBTFUL = {
    "a mean times the length": (lambda m, s, b: errors(s, b).mean() * len(s), "taken for a constant"),
    "by the length's root": (lambda m, s, b: errors(s, b).mean() / math.sqrt(len(s)), "taken for a constant"),
    "by one less than the length": (lambda m, s, b: s.square().sum() / (len(s) - 1), "taken for a count"),
    "a ratio of numbers": (lambda m, s, b: masked(s, b) * (s.mean().item() / masked(s, b).item()), "differs by rank"),
    "cut to the longest": (lambda m, s, b: errors(s, b)[:, : b["mask"].sum(1).max()].mean(), "differs by rank"),
    "the larger of two means": (lambda m, s, b: max(s[:, 0, 0].mean(), s[:, 1, 0].mean()), "only some ranks"),
    "picked in NumPy": (lambda m, s, b: s[np.argsort(b["worth"].numpy())[:1]].square().mean(), "cannot be followed"),
    "weights from NumPy": (weights_from_numpy, "differs by rank"),
    "rewards from a list": (
        lambda m, s, b: (s[:, 0, 0] * torch.tensor(sorted(b["worth"].tolist()))).mean(),
        "cannot be followed",
    ),
}
