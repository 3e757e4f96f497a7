"""The plan of one long, plain sequence, from which a GPU reads that of any padded or packed call."""

import torch

from foveate.patterns import Causal, Chunks, Full, Pattern, Sinks, Window
from foveate.patterns.tokens import Shape
from foveate.planning.cache import plan_for
from foveate.planning.packing import Packing
from foveate.planning.plan import Plan

GRAIN = 4096  # of a template's length, so that a growing sequence keeps its template


def template_for(
    pattern: Pattern, packing: Packing, shape: Shape, device: torch.device, transposed: bool
) -> Plan | None:
    """None unless the call is packed, and each token's ranges follow from its position and its document's extent."""
    key_mask, documents, query_documents, key_ranges, first_query, dropped = packing
    if key_mask is None and documents is None and key_ranges is None and first_query is None:
        return None
    if query_documents is not None or dropped is not None or shape.q_len > shape.kv_len:
        return None
    if transposed and (shape.q_len < shape.kv_len or key_ranges is not None or first_query is not None):
        return None
    for leaf in pattern.leaves():
        # Not their subclasses, which may read a length.
        if type(leaf) not in (Full, Causal, Window, Chunks, Sinks) or getattr(leaf, "dilation", 1) > 1:
            return None
    length = (shape.kv_len // GRAIN + 1) * GRAIN
    return plan_for(pattern, Packing(), Shape(1, 1, length, length), device, transposed)
