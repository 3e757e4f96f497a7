"""A model run in two parts, so that the logits of a long input never exist all at once."""

from copy import copy
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import PreTrainedModel


class SplitModel:
    """A model's body, which turns tokens into hidden states, and its head, which turns any few of those into logits.

    Heads cap, scale and transform in ways that only their model's `forward` knows. So the head is run by calling the
    whole model while its body hands back the hidden states that we already have.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        finished: list[tuple[str, PreTrainedModel, Any]] = []
        hooks = [
            module.register_forward_hook(lambda module, _, output, name=name: finished.append((name, module, output)))
            for name, module in model.named_modules()
            if name and isinstance(module, PreTrainedModel)
        ]
        self._any_tokens = torch.zeros(1, 2, dtype=torch.long, device=model.device)
        with torch.inference_mode():
            output = model(input_ids=self._any_tokens, use_cache=False, return_dict=True)
        for hook in hooks:
            hook.remove()
        self.has_head = "logits" in output
        if self.has_head and not finished:
            raise ValueError(f"the head of {type(model).__name__} cannot be run apart from its body")
        # The body is the inner model that finishes last. It is not always `base_model`: OPT's head goes around that.
        name, self._body, self._output = finished[-1] if self.has_head else ("", model, output)
        self.body_prefix = name and f"{name}."
        self.head_has_weights = bool(set(model.parameters()) - set(self._body.parameters()))

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """`(length,)` tokens to `(length, width)`, with no cache kept."""
        return self._body(input_ids=tokens[None], use_cache=False, return_dict=True).last_hidden_state[0]

    def logits(self, hidden_states: Tensor) -> Tensor:
        """`(rows, width)` to `(rows, vocabulary)`."""
        output = copy(self._output)
        output.last_hidden_state = hidden_states[None]
        with patch.object(self._body, "forward", lambda *args, **kwargs: output):
            return self.model(input_ids=self._any_tokens, return_dict=True).logits[0]
