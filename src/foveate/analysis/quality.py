"""What a model is asked to predict, and how its answers under a method compare with its own."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor

if TYPE_CHECKING:
    from foveate.hf.loading import Checkpoint

PASSAGES = 4
CUE = 8  # the first tokens of a repeated passage, from which a model must recognise it
FEWEST_FOR_RECALL = 256  # tokens
MASKED_SHARE = 0.15
LOGIT_ROWS = 128  # at a time


@dataclass(frozen=True)
class Task:
    tokens: Tensor  # (length,) the model's input
    positions: Tensor  # (scored,) where its predictions are read
    targets: Tensor  # (scored,) the token that is right at each
    recalled: Tensor  # (scored,) bool: the targets that can be copied from far back


class Scores(TypedDict, total=False):
    loss: float
    kl: float
    recall: float


def task_for(text: list[int], checkpoint: "Checkpoint", has_head: bool) -> Task:
    if checkpoint.causal and has_head:
        return next_tokens(text)
    return masked_tokens(text, checkpoint.tokenizer.mask_token_id if has_head else None)


def next_tokens(text: list[int]) -> Task:
    """Predict each next token. The last tenth repeats one passage from each quarter of the first half."""
    tokens, recalled = torch.tensor(text), torch.zeros(len(text), dtype=torch.bool)
    if len(text) >= FEWEST_FOR_RECALL:
        draw = random.Random(0)
        size, quarter = max(len(text) // (10 * PASSAGES), CUE + 4), len(text) // (2 * PASSAGES)
        # No passage holds the first token, which may mark the start of a text.
        starts = [index * quarter + draw.randint(1, quarter - size) for index in range(PASSAGES)]
        draw.shuffle(starts)
        tokens[-PASSAGES * size :] = torch.cat([tokens[start : start + size] for start in starts])
        recalled[-PASSAGES * size :].view(PASSAGES, size)[:, CUE:] = True
    return Task(tokens, torch.arange(len(text) - 1), tokens[1:], recalled[1:])


def masked_tokens(text: list[int], mask_token: int | None) -> Task:
    """Predict a seeded share of the tokens, hidden behind `mask_token`. Without one, nothing is predicted."""
    count = 0 if mask_token is None else round(MASKED_SHARE * len(text))
    # The first and the last token are the model's own marks.
    positions = torch.tensor(sorted(random.Random(0).sample(range(1, len(text) - 1), count)), dtype=torch.long)
    tokens = torch.tensor(text)
    masked = tokens if mask_token is None else tokens.index_fill(0, positions, mask_token)
    return Task(masked, positions, tokens[positions], torch.zeros(count, dtype=torch.bool))


def hidden_error(hidden: Tensor, own: Tensor) -> float:
    """The norm of the change in the last hidden states, as a share of the norm of the model's own."""
    change = torch.linalg.vector_norm(hidden - own, dim=-1, dtype=torch.float32)
    return float(change.norm() / torch.linalg.vector_norm(own, dim=-1, dtype=torch.float32).norm())


def score(task: Task, head: Callable[[Tensor], Tensor], hidden: Tensor, own: Tensor) -> Scores:
    """`loss`, `kl` and `recall` from a method's last hidden states and the model's own, where the task gives them."""
    return score_with_hits(task, head, hidden, own)[0]


def score_with_hits(task: Task, head: Callable[[Tensor], Tensor], hidden: Tensor, own: Tensor) -> tuple[Scores, Tensor]:
    """Also 1 for each recalled token that it gets right, and 0 for the others."""
    if not len(task.positions):
        return {}, torch.zeros(0)
    differs = not torch.equal(hidden, own)
    losses, divergences, hits = [], [], []
    for positions, targets in zip(task.positions.split(LOGIT_ROWS), task.targets.to(own.device).split(LOGIT_ROWS)):
        log_shares = head(hidden[positions]).log_softmax(-1, dtype=torch.float32)
        losses.append(torch.nn.functional.nll_loss(log_shares, targets, reduction="none"))
        hits.append(torch.where(losses[-1].isnan(), torch.nan, log_shares.argmax(-1) == targets))
        if differs:
            own_log_shares = head(own[positions]).log_softmax(-1, dtype=torch.float32)
            divergences.append(torch.linalg.vecdot(own_log_shares.exp(), own_log_shares - log_shares))
    scores: Scores = {
        "loss": float(torch.cat(losses).mean()),
        # Rounding can take the divergence of equal distributions just below zero.
        "kl": float(torch.cat(divergences).mean().clamp(min=0)) if differs else 0.0,
    }
    if len(recalled := torch.cat(hits).cpu()[task.recalled].double()):
        scores["recall"] = float(recalled.mean())
    return scores, recalled
