"""foveate inside transformers models. Importing this package registers `attn_implementation="foveate"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from foveate.hf import attention, batching, masks
from foveate.hf.cache import Cache
from foveate.hf.placing import layer_methods
from foveate.hf.recording import density
from foveate.hf.switching import NAME, apply, remove

__all__ = ["Cache", "apply", "density", "layer_methods", "remove"]

AttentionInterface.register(NAME, attention.attend)
# Without a mask function under the same name, transformers drops the padding.
AttentionMaskInterface.register(NAME, masks.describe)
batching.register()
