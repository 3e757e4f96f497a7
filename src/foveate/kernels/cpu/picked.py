"""A picked pass as steps. Tiles of one width share a step whatever their heads, so that none is padded to another's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from foveate.kernels.cpu.batching import how_many
from foveate.kernels.cpu.cutting import NEVER
from foveate.kernels.cpu.ranges import MOST_COLUMNS, masks_of
from foveate.kernels.cpu.steps import Step
from foveate.kernels.cpu.tiles import Gathered
from foveate.planning import TILE, PickedPass
from foveate.planning.counting import spans

_ONE = slice(0, 1)


def steps(one: PickedPass, group: int, pairs: int, dtype: torch.dtype) -> Iterator[Step]:
    _, heads, count = one.widths.shape
    device, widths, length = one.columns.device, one.widths.flatten(), one.bounds.shape[3]
    # Rows past the end repeat the last one.
    rows = torch.arange(count * TILE, device=device).clamp_(max=length - 1).view(count, TILE)
    bounds = one.bounds[..., rows].movedim(2, 0).flatten(1, 3)
    hidden = bounds[0] >= bounds[1]
    first, last = bounds[0].masked_fill(hidden, NEVER).amin(1), bounds[1].masked_fill(hidden, 0).amax(1)
    bounds = (bounds - first[:, None]).masked_fill_(hidden, 0).cpu()
    lefts, rights = bounds[0].amax(1).tolist(), bounds[1].amin(1).tolist()
    for width, tiles in _batches(widths.cpu(), pairs):
        listed, numbers = tiles.tolist(), tiles.to(device)
        core = max(lefts[tile] for tile in listed), min(rights[tile] for tile in listed)
        sequences, head = numbers // (heads * count), numbers // count % heads
        queries = Gathered(sequences, rows[numbers % count], head)
        for span in spans(width, MOST_COLUMNS, TILE):
            places = first[numbers, None] + torch.arange(span.start, span.stop, dtype=torch.int32, device=device)
            columns = one.columns.index_select(0, places.minimum(last[numbers, None] - 1).view(-1)).view_as(places)
            masks = masks_of(bounds[None, :, tiles], core, span, False, dtype).to(device)
            yield Step(_ONE, _ONE, queries, Gathered(sequences, columns, head // group), masks, span.start > 0, False)


def _batches(widths: Tensor, pairs: int) -> Iterator[tuple[int, Tensor]]:
    widths, order = widths.sort(stable=True)
    kinds, counts = widths.unique_consecutive(return_counts=True)
    for width, tiles in zip(kinds.tolist(), order.split(counts.tolist())):
        while width and len(tiles):
            count = how_many(TILE, width, pairs, len(tiles))
            yield width, tiles[:count]
            tiles = tiles[count:]
