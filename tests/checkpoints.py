"""Tiny models with random weights, saved with a tokenizer as a user's folder would be."""

import random

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

START, PAD, END, MASK, UNKNOWN = range(5)
MARKS = ["<s>", "<pad>", "</s>", "<mask>", "<unk>"]
LETTERS = "abcde \n"  # so few that even a random model predicts some of them
TEXT = "".join(random.Random(0).choices(LETTERS, k=2000))
SIZES = {
    "vocab_size": len(MARKS) + len(LETTERS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,  # large enough that attention matters
    "bos_token_id": START,
    "pad_token_id": PAD,
    "eos_token_id": END,
}


def encoded(text):
    return [len(MARKS) + LETTERS.index(letter) for letter in text]


def save_tokenizer(folder, template="<s> $A"):
    """One token for each letter. A carriage return or a byte-order mark would be an unknown one."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*MARKS, *LETTERS])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", START), ("</s>", END)])
    marks = dict(zip(["bos_token", "pad_token", "eos_token", "mask_token", "unk_token"], MARKS))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **marks).save_pretrained(folder)


def save(folder, name, template="<s> $A", **settings):
    """Save a model of the class `name`, and return it with eager attention."""
    return _save(folder, name, template, SIZES | settings)


def save_with_vision(folder, name, text, vision):
    """The same for a vision-language model, whose two parts have the model types `text` and `vision`."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    parts = {
        "text_config": SIZES | {"model_type": text, "num_key_value_heads": 2, "head_dim": 8},
        "vision_config": sizes | {"model_type": vision, "image_size": 16, "patch_size": 4},
    }
    return _save(folder, name, "<s> $A", parts)


def _save(folder, name, template, settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    model.save_pretrained(folder)
    save_tokenizer(folder, template)
    return model
