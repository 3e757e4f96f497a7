"""Attention over a sequence that is sharded across processes."""

from foveate.distributed.functional import attention, gather, positions, shard
from foveate.distributed.routes import traffic

__all__ = ["attention", "gather", "positions", "shard", "traffic"]
