"""Caches for generation: pages of keys and values, and the states of linear methods."""

from foveate.cache.paged import PagedCache
from foveate.cache.table import PoolFull

__all__ = ["PagedCache", "PoolFull"]
