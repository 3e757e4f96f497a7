"""Text models from a hub name or a folder. No code that comes with a checkpoint is ever run."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.logging import set_tqdm_hook

from foveate.hf.calls import check_causal
from foveate.hf.heads import SplitModel
from foveate.hf.identity import check_made_for
from foveate.hf.layers import check_switchable, is_causal, parts, self_attention_layers
from foveate.methods import Method
from foveate.patterns import Pattern
from foveate.policy import Policy

# Found in the name of a class that predicts tokens.
_PREDICTS_TOKENS = re.compile("CausalLM|MaskedLM|LMHead|DoubleHeads|ConditionalGeneration|PreTraining")


@dataclass(frozen=True)
class Checkpoint:
    """What is known of a model before its weights are fetched, which is enough to refuse most bad requests."""

    name: str
    tokenizer: PreTrainedTokenizerBase
    outline: PreTrainedModel  # the model with no weights, on the meta device
    causal: bool
    architectures: list[str]  # the classes that it was saved from, if its config says
    reads_marks: bool = False  # whether a special token that a text spells out is that token, or stays text

    @classmethod
    def find(cls, name: str) -> "Checkpoint":
        outline, causal, architectures = outline_of(name)
        with _reading(name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, truncation_side="right", trust_remote_code=False
            )
            # Without its files, transformers builds a tokenizer that knows only the special tokens.
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("it has no tokenizer files")
        return cls(name, tokenizer, outline, causal, architectures)

    @classmethod
    def of(cls, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> "Checkpoint":
        """For a model that is already loaded, which is its own outline."""
        outline = parts(model)[0]
        _, causal = _kind(outline.config)
        _check_reads_text(outline)
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise TypeError(f"a loaded model needs its transformers tokenizer, not {type(tokenizer).__name__}")
        # A tokenizer keeps the settings of its last call.
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.truncation_side = "right"
        return cls(outline.name_or_path or type(outline).__name__, tokenizer, outline, causal, [])

    @property
    def most_tokens(self) -> int | None:
        """The longest input that the model takes, if it states one."""
        for name, module in self.outline.named_modules():
            # RoBERTa and its kin count positions from after the padding token's.
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
                return module.num_embeddings - module.padding_idx - 1
        return getattr(self.outline.config.get_text_config(), "max_position_embeddings", None)

    def encode(self, text: str, most: int) -> list[int]:
        """The first tokens of `text`, between the model's own marks."""
        ids = self._encoded(text, most)["input_ids"]
        if max(ids, default=0) >= (known := self.outline.config.get_text_config().vocab_size):
            raise ValueError(f"the tokenizer of {self.name!r} gives token {max(ids):,}, but the model knows {known:,}")
        return ids

    def labels(self, text: str, most: int) -> list[str]:
        """The characters of each of those tokens. Tokens that share a character's bytes each get all of it."""
        encoded = self._encoded(text, most, return_offsets_mapping=getattr(self.tokenizer, "is_fast", False))
        spans = encoded.get("offset_mapping") or [(0, 0)] * most
        return [text[slice(*span)] or str(self.tokenizer.decode([x])) for x, span in zip(encoded["input_ids"], spans)]

    def _encoded(self, text: str, most: int, **options: Any) -> Any:
        splits = not self.reads_marks
        return self.tokenizer(text, truncation=True, max_length=most, split_special_tokens=splits, **options)

    def check(self, method: Pattern | Method | Policy) -> None:
        """Refuse a method that is not causal, if the model is, and a policy for another architecture."""
        if isinstance(method, Policy):
            check_made_for(method, self.outline)
        for layer in self_attention_layers(self.outline):
            if isinstance(method, Method) and is_causal(layer):
                check_causal(method, layer)

    def load(self, device: torch.device, dtype: torch.dtype | None) -> SplitModel:
        """The model, in the checkpoint's dtype unless one is given."""
        # SDPA has no soft cap, so such a model is itself only with eager attention.
        capped = getattr(self.outline.config.get_text_config(), "attn_logit_softcapping", None) is not None
        with _reading(self.name):
            builder: Any = type(self.outline)
            model, report = builder.from_pretrained(
                self.name,
                dtype=dtype or "auto",
                attn_implementation="sdpa" if self.outline._supports_sdpa and not capped else "eager",
                output_loading_info=True,
            )
            split = SplitModel(model.to(device).eval())
            # What the checkpoint lacks is left random. Nothing here reads a pooler.
            random = sorted(key for key in report["missing_keys"] if "pooler" not in key)
            if lacking := [key for key in random if key.startswith(split.body_prefix)]:
                raise ValueError(f"it lacks {len(lacking)} of the model's weights, such as {lacking[0]}")
        # A head that only reuses the embeddings is never missing, so the class that was saved must vouch for it.
        split.has_head &= not random and (split.head_has_weights or self._saved_with_head())
        return split

    def _saved_with_head(self) -> bool:
        built = type(self.outline).__name__
        return any(name == built or _PREDICTS_TOKENS.search(name) for name in self.architectures or [built])


def _check_reads_text(model: PreTrainedModel) -> None:
    if model.main_input_name != "input_ids":
        raise ValueError(f"{model.config.model_type} is not a text model")
    check_switchable(model)


def outline_of(name: str) -> tuple[PreTrainedModel, bool, list[str]]:
    """From its config alone: the model on the meta device, whether it is causal, and its architectures."""
    with _reading(name):
        config = _config(name)
        builder, causal = _kind(config)
        # Read here, since the outline may be built from only the text part of the config.
        architectures = config.architectures or []
        with torch.device("meta"):
            outline = builder.from_config(config, attn_implementation="eager", trust_remote_code=False)
        _check_reads_text(outline)
    return outline, causal, architectures


def _config(name: str) -> PreTrainedConfig:
    path = Path(name)
    if path.is_file():
        raise ValueError("it is a file: give the folder that holds config.json")
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError("the folder has no config.json")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if path.is_dir():
            raise
        raise ValueError(f"there is no such folder, and the hub did not supply it ({_first_line(error)})") from error


def _kind(config: PreTrainedConfig) -> tuple[Any, bool]:
    """The class that builds the model with its language head, if it has one, and whether the model is causal."""
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder, not a causal model or an encoder")
    # BERT is listed as causal too, since it can be configured as a decoder.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM, False
    two_way = _is_two_way(config) or _is_two_way(config.get_text_config())
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return (transformers.AutoModel, False) if two_way else (transformers.AutoModelForCausalLM, True)
    # A model that also takes images or sound is a causal model when given only text.
    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        # On text alone, PaliGemma is causal with eager attention and bidirectional with SDPA.
        if two_way:
            raise ValueError(f"{config.model_type} reads its prompt both ways, so it is not a causal model on text")
        return transformers.AutoModelForMultimodalLM, True
    return transformers.AutoModel, False


def _is_two_way(config: PreTrainedConfig) -> bool:
    """Embedding models are often decoders with the causal mask taken away."""
    bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return bidirectional or not getattr(config, "is_causal", True)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Hold back transformers' reports and bars, and turn whatever its many file readers raise into one error."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.ERROR))
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot use the model {name!r}: {_first_line(error)}") from error
    finally:
        set_tqdm_hook(hook)
        logging.disable(disabled)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
