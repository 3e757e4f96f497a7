"""Linear, low-rank and hybrid methods: short compositions of the softmax engine and the linear scan."""

from foveate.methods.base import Method

__all__ = ["Method"]
