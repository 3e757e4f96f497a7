"""Send float32 matrix products to oneDNN on processors where that doubles their speed.

PyTorch gives them to MKL, which uses only half the vector width of AMD's processors. oneDNN uses all of it, but PyTorch
calls it only when allowed to round to bfloat16. oneDNN does that rounding only on Intel's AMX unit, so elsewhere the
permission changes the library and not the precision. The first use checks this.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from foveate.kernels.calibration import HOST, setting

_capabilities = torch.cpu.get_capabilities()
# Only AMD's processors have SSE4a.
SUITS_PROCESSOR = bool(_capabilities.get("sse4a") and _capabilities.get("avx512_bf16"))
KEEPS_PRECISION = bool(_capabilities.get("avx512_bw") and not _capabilities.get("amx_bf16"))
_lock = threading.Lock()
_users = 0  # the setting is the process's, so the last thread to leave restores it
_before = "none"


def is_enabled() -> bool:
    return torch._C._get_mkldnn_enabled()


is_enabled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_faster() -> bool:
    return KEEPS_PRECISION and setting(HOST, "onednn", SUITS_PROCESSOR) and is_enabled() and _keeps_every_bit()


@cache
def _keeps_every_bit() -> bool:
    identity = torch.eye(64, dtype=torch.float32, device="cpu").repeat(2, 1, 1)
    thirds = torch.full_like(identity, 1 / 3)
    with products():
        return torch.equal(torch.bmm(thirds, identity), thirds)


@contextmanager
def products() -> Iterator[None]:
    global _users, _before
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _lock:
        if _users == 0:
            _before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                # "none" inherits from a wider setting, and reads as that.
                matmul.fp32_precision = "none"
                if matmul.fp32_precision != _before:
                    matmul.fp32_precision = _before
