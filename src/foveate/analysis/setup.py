"""From a command's arguments to a model and its input. Bad input is refused before any weights are fetched."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from foveate.analysis.measuring import usable_device
from foveate.analysis.texts import Text

if TYPE_CHECKING:
    from foveate.hf.heads import SplitModel
    from foveate.hf.loading import Checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TOKENS = 8192
FEWEST_TOKENS = 16
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Setup:
    checkpoint: "Checkpoint"
    text: Text
    ids: list[int]  # the text's first tokens
    device: torch.device
    dtype: torch.dtype | None  # None is the checkpoint's own

    @classmethod
    def of(
        cls,
        model: str | os.PathLike[str] | Callable[[], "Checkpoint"],
        text: str | os.PathLike[str] | None,
        tokens: int | None,
        device: str | torch.device | None,
        dtype: str | torch.dtype | None,
        *,
        fewest: int = FEWEST_TOKENS,
        default: int = DEFAULT_TOKENS,
    ) -> "Setup":
        """Without `tokens`, the input has `default` of them, or as many as the model takes and the text has."""
        device = usable_device(device)
        dtype = _chosen_dtype(dtype, device)
        if tokens is not None and tokens < fewest:
            raise ValueError(f"the input needs at least {fewest} tokens, not {tokens}")
        source = Text(text)

        # transformers takes seconds to import, so it waits for the checks that can do without it.
        from foveate.hf.loading import Checkpoint

        checkpoint = model() if callable(model) else Checkpoint.find(os.fspath(model))
        most = checkpoint.most_tokens
        if tokens and most and tokens > most:
            raise ValueError(f"{checkpoint.name} takes at most {most:,} tokens, not {tokens:,}")
        ids = source.tokens(checkpoint.encode, tokens or min(default, most or default))
        if len(ids) < (needed := tokens or fewest):
            raise ValueError(f"{source.name} is too short: it gives {len(ids):,} of the {needed:,} tokens needed")
        return cls(checkpoint, source, ids, device, dtype)

    def load(self, progress: Callable[[str], None]) -> "SplitModel":
        progress(f"Loading {self.checkpoint.name}")
        return self.checkpoint.load(self.device, self.dtype)


def _chosen_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype | None:
    if dtype is None:
        return torch.float32 if device.type == "cpu" else None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ValueError(f"the dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    return DTYPES[name]
