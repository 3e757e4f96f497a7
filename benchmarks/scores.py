"""A learned score against its formula: `python benchmarks/scores.py SCORE TOKENS HEADS PATTERN...`.

It prints rows of the table in docs/scores.md.
"""

import sys
from collections.abc import Callable

import torch

import foveate as fv
from foveate.analysis.measuring import median_seconds, peak_bytes
from foveate.nn.scores import RADIUS, scored

SIZE = 64


def measure(score: str, tokens: int, heads: int, pattern: fv.Pattern) -> str:
    method, scale = scored(pattern, score, None, heads, SIZE), 1.0 if score == "additive" else SIZE**-0.5
    q, k, v, d_out = (torch.randn(1, heads, tokens, SIZE, requires_grad=True) for _ in range(4))
    hidden, slots = None if pattern == fv.Full() else ~pattern.mask(tokens, tokens), torch.arange(tokens)
    entries = ((slots - slots[:, None]).clamp(-RADIUS, RADIUS) + RADIUS).expand(1, heads, -1, -1)

    def formula() -> torch.Tensor:
        if score == "additive":
            terms = (q[:, :, :, None] + k[:, :, None]).tanh_().flatten(2, 3)
            scores = (terms @ method.weight[..., None]).view(entries.shape)
        else:
            scores = (q @ k.mT + (q @ method.weight.T).gather(3, entries)) * scale
        return (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(3) @ v

    def ours() -> torch.Tensor:
        return fv.attention(q, k, v, method, scale=scale)

    def figures(attend: Callable[[], torch.Tensor]) -> list[float]:
        def train() -> None:
            torch.autograd.grad(attend(), (q, k, v, method.weight), d_out)

        peak = peak_bytes(train, q.device) / 2**20
        calls = torch.no_grad()(attend), train
        return [*(median_seconds(call, q.device, repeats=1, budget=0.5) * 1000 for call in calls), peak]

    with torch.no_grad():
        torch.testing.assert_close(ours(), formula())
    cells = [" / ".join(f"{x:,.{int(x < 100)}f}" for x in pair) for pair in zip(figures(ours), figures(formula))]
    return f"| {score} | {tokens:,} | {heads} | `{pattern}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    for text in sys.argv[4:]:
        print(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), fv.parse(text)), flush=True)
