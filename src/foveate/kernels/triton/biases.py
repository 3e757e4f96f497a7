"""Read the bias of a visit: from slopes, from a table or from a tensor."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import scoring
from foveate.kernels.tensors import broadcast_strides
from foveate.kernels.triton.scattered import fetch
from foveate.kernels.triton.walk import Visit, strided

LOWEST = tl.constexpr(-5e37)  # a finite entry is raised to this, so that in base 2 it is still above `NO_PEAK`
# Where some pairs lie against a table. Each is a bit, so `&` gives what two sets of pairs share, or else `ACROSS`.
ACROSS, INSIDE, BEFORE, AFTER = map(tl.constexpr, (0, 1, 2, 4))


class Bias(NamedTuple):
    """`scoring.Bias` as a kernel's argument, in a pass's rows and columns. Of the first three, at most one is given."""

    slopes: Tensor | None = None
    table: Tensor | None = None
    tensor: Tensor | None = None
    rows: Tensor | None = None  # the codes, for slopes and a table
    columns: Tensor | None = None
    row_stride: tl.int64 = None  # between the sequences of the codes, or along a tensor's axis
    column_stride: tl.int64 = None
    batch_stride: tl.int64 = None
    head_stride: tl.int64 = None
    last: tl.int32 = None  # entry of a table
    sign: tl.int32 = None  # 1 where columns are keys, and -1 where they are queries


class Rows(NamedTuple):
    """What a program reads once."""

    sequence: tl.tensor
    codes: tl.tensor  # (height,) for a tensor, their offsets in it, negated
    lowest: tl.tensor
    highest: tl.tensor


class Lookup(NamedTuple):
    """Where the bias of a visit lies. `columns - rows` is a key's code less a query's, or an offset in a tensor."""

    plane: tl.tensor  # the offset of the sequence and head
    rows: tl.tensor  # (height, 1)
    columns: tl.tensor  # (1, width)
    reach: tl.tensor  # in a table: `BEFORE`, `AFTER`, `INSIDE` or `ACROSS`


def bias_of(bias: scoring.Bias | None) -> Bias:
    if bias is None:
        return Bias()
    values, queries, keys = bias
    if queries is None or keys is None:
        values = values.float() if values.itemsize == 1 else values  # not every card can convert float8
        batch, head, row, column = broadcast_strides(values)
        return Bias(tensor=values, row_stride=row, column_stride=column, batch_stride=batch, head_stride=head)
    if values.ndim == 1 and max(queries.shape[1], keys.shape[1]) <= 2**24:
        # Converted once, and not for each pair. Their differences are exact.
        queries, keys = queries.float(), keys.float()
    (rows, row_stride), (columns, column_stride) = strided(queries), strided(keys)
    slopes, table = (values, None) if values.ndim == 1 else (None, values)
    entries = values.numel() // len(values)
    return Bias(slopes, table, None, rows, columns, row_stride, column_stride, 0, entries, entries - 1, 1)


def transposed(bias: Bias) -> Bias:
    if bias.row_stride is None:
        return bias
    strides = {"row_stride": bias.column_stride, "column_stride": bias.row_stride}
    return bias._replace(rows=bias.columns, columns=bias.rows, sign=-1, **strides)


@triton.jit
def rows_of(bias: Bias, sequence: tl.tensor, rows: tl.tensor) -> Rows:
    codes = rows
    if bias.tensor is not None:
        codes = -rows.to(tl.int64) * bias.row_stride
    elif bias.rows is not None:
        codes = tl.load(bias.rows + sequence * bias.row_stride + rows)
    if bias.table is not None:
        codes *= bias.sign
    return Rows(sequence, codes, tl.min(codes), tl.max(codes))


@triton.jit
def look_up(bias: Bias, rows: Rows, visit: Visit) -> Lookup:
    plane, columns, reach = visit.head, visit.columns, ACROSS
    if bias.head_stride is not None:
        plane = rows.sequence * bias.batch_stride + visit.head * bias.head_stride
    if bias.tensor is not None:
        columns = columns.to(tl.int64) * bias.column_stride
    elif bias.columns is not None:
        columns = tl.load(bias.columns + rows.sequence * bias.column_stride + columns)
    if bias.table is not None:
        columns *= bias.sign
        low, high = columns - rows.highest, columns - rows.lowest
        reaches = tl.where((low >= 0) & (high <= bias.last), INSIDE, ACROSS)
        reach = tl.reduce(tl.where(high < 0, BEFORE, tl.where(low > bias.last, AFTER, reaches)), 0, _shared)
    return Lookup(plane, rows.codes[:, None], columns[None, :], reach)


@triton.jit
def biased(logits: tl.tensor, gain: tl.tensor, bias: Bias, lookup: Lookup) -> Any:
    """`logits` plus `gain` times their bias, but for the level that is also returned: a bias that all pairs share.

    Most visits of a long sequence lie beyond a table's ends. They take no instruction for each pair.
    """
    level = 0.0
    if bias.slopes is not None:
        # Triton would make a plain sum the product's accumulator, which then waits for codes that are not pipelined.
        distances = tl.abs(lookup.columns - lookup.rows).to(tl.float32)
        logits = tl.fma(distances, fetch(bias.slopes + lookup.plane) * -gain, logits)
    elif bias.table is not None:
        table, near = bias.table + lookup.plane, logits
        if is_near(lookup):
            if lookup.reach == INSIDE:
                values = fetch(addresses_in(table, lookup))
            else:
                values = fetch(table + tl.minimum(tl.maximum(lookup.columns - lookup.rows, 0), bias.last))
            near = tl.fma(values, gain, logits)
        logits = tl.where(is_near(lookup), near, logits)  # for the reason in `hide`
        level = tl.where(is_near(lookup), 0.0, tl.where(lookup.reach == BEFORE, fetch(table), fetch(table + bias.last)))
    elif bias.tensor is not None:
        values = fetch(addresses_in(bias.tensor + lookup.plane, lookup))
        logits += tl.where((values < LOWEST) & (values != float("-inf")), LOWEST, values) * gain
    return logits, level


@triton.jit
def addresses_in(plane: tl.tensor, lookup: Lookup) -> tl.tensor:
    """Unclamped. A row's part is worked out once."""
    return (plane + -lookup.rows) + lookup.columns


@triton.jit
def is_near(lookup: Lookup) -> tl.tensor:
    return lookup.reach <= INSIDE


@triton.jit
def _shared(reach: tl.tensor, other: tl.tensor) -> tl.tensor:
    return reach & other
