"""What a query sees on a grid, laid flat."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from foveate.analysis.showing import Sight

GAP, UNSEEN, SEEN, QUERY = range(4)  # the later hides the earlier, where cells are pooled


def laid_flat(sight: Sight, side: int) -> tuple[Tensor, str]:
    """Codes in at most `side` rows and columns, and their caption. A video shows only the frames that matter."""
    codes = torch.where(sight.seen, SEEN, UNSEEN)
    if sight.cell is not None:
        codes[sight.cell] = QUERY
    caption = f"token {sight.query:,}{f' at {list(sight.cell)}' if sight.cell else ''} sees {sight.keys:,} keys"
    frames = torch.atleast_2d(codes)[None] if codes.ndim < 3 else codes
    if codes.ndim == 3 and (numbers := (codes > UNSEEN).flatten(1).any(1).nonzero().flatten().tolist()):
        frames = codes[numbers[0] : numbers[-1] + 1]
        caption += f", frame {numbers[0]}" if len(numbers) == 1 else f", frames {numbers[0]} to {numbers[-1]}"
    count, height, width = frames.shape
    across = min(count, math.ceil(math.sqrt(count * height / width)))
    frames = pad(frames, (0, 1, 0, 1, 0, -count % across), value=GAP)
    flat = frames.unflatten(0, (-1, across)).transpose(1, 2).flatten(2).flatten(0, 1)[:-1, :-1]
    step = -(-max(flat.shape) // side)
    return max_pool2d(flat[None].float(), step, ceil_mode=True)[0].long(), caption
