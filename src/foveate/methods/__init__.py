"""The methods that are not patterns: compositions of the softmax engine and the linear scan."""

from foveate.methods.adaptive import Adaptive
from foveate.methods.base import Method
from foveate.methods.bucketed import LSH
from foveate.methods.hybrids import ByLength, Mix
from foveate.methods.learned import LearnedBlocks, Router
from foveate.methods.linear import Linear
from foveate.methods.linformer import Linformer
from foveate.methods.local_linear import LocalLinear
from foveate.methods.nystrom import Nystrom
from foveate.methods.performer import Performer
from foveate.methods.pooled import Pooled
from foveate.methods.routing import Routing

__all__ = [
    "LSH",
    "Adaptive",
    "ByLength",
    "LearnedBlocks",
    "Linear",
    "Linformer",
    "LocalLinear",
    "Method",
    "Mix",
    "Nystrom",
    "Performer",
    "Pooled",
    "Router",
    "Routing",
]
