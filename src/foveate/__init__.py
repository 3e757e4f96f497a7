"""Efficient attention for PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from foveate import distributed, features, nn
from foveate.biases import ALiBi, RelativeBias
from foveate.cache import PagedCache, PoolFull
from foveate.functional import attention, documents_from_cu_seqlens, merge
from foveate.methods import (
    LSH,
    Adaptive,
    ByLength,
    LearnedBlocks,
    Linear,
    Linformer,
    LocalLinear,
    Method,
    Mix,
    Nystrom,
    Performer,
    Pooled,
    Router,
    Routing,
)
from foveate.parsing import parse
from foveate.patterns import (
    Axial,
    Blocks,
    Causal,
    Chunks,
    Full,
    Global,
    Mask,
    Neighborhood,
    Pattern,
    Rule,
    Sinks,
    Strided,
    Summaries,
    Swin,
    Window,
    bigbird,
    longformer,
    sparse_transformer,
)
from foveate.policy import Policy
from foveate.weights import attention_weights

__version__ = "0.2.0"
__all__ = [
    "LSH",
    "ALiBi",
    "Adaptive",
    "Axial",
    "Blocks",
    "ByLength",
    "Causal",
    "Chunks",
    "Full",
    "Global",
    "LearnedBlocks",
    "Linear",
    "Linformer",
    "LocalLinear",
    "Mask",
    "Method",
    "Mix",
    "Neighborhood",
    "Nystrom",
    "PagedCache",
    "Pattern",
    "Performer",
    "Policy",
    "PoolFull",
    "Pooled",
    "RelativeBias",
    "Router",
    "Routing",
    "Rule",
    "Sinks",
    "Strided",
    "Summaries",
    "Swin",
    "Window",
    "attention",
    "attention_weights",
    "bigbird",
    "distributed",
    "documents_from_cu_seqlens",
    "features",
    "longformer",
    "merge",
    "nn",
    "parse",
    "sparse_transformer",
]

if TYPE_CHECKING:
    from foveate import hf as hf
else:

    def __getattr__(name: str) -> ModuleType:
        """`fv.hf` loads transformers, so it waits for its first use."""
        if name == "hf":
            return importlib.import_module("foveate.hf")
        raise AttributeError(f"module 'foveate' has no attribute {name!r}")
