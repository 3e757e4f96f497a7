"""The six laws, for every method on every device."""

import pytest
import torch
from torch.testing import assert_close

import foveate as fv
from foveate.analysis.measuring import peak_bytes

LAYOUT = torch.rand(600, 600, generator=torch.Generator().manual_seed(0)) < 0.01
BY_POSITION = [
    fv.Full(),
    fv.Causal(),
    fv.Window(20, 7),
    fv.Window(9, 9, dilation=3),
    fv.Strided(37),
    fv.Chunks(8),
    fv.Sinks(4),
    fv.Global([0, 11, 90]),
    fv.Blocks(LAYOUT | torch.eye(600, dtype=torch.bool), 24),
    fv.Causal() & (fv.Sinks(4) | fv.Window(31, 0)),
    fv.longformer(16, [2, 50]),
    fv.bigbird(16),
    fv.sparse_transformer(12),
    fv.sparse_transformer(12, "fixed", 2),
]
torch.manual_seed(0)
OTHERS = [
    method
    for causal in (True, False)
    for method in [
        fv.Linear(causal=causal),
        fv.Linear("relu", causal=causal, chunk=48),
        fv.Linear(fv.features.Exp(16), causal=causal, decay=0.95 if causal else None),
        # Near a root of the kernel, the gradient of a row with one key is all rounding.
        fv.Linear(fv.features.Polynomial(c=25), causal=causal),
        fv.Performer(16, 32, causal=causal),
        fv.LocalLinear(20, causal=causal),
        fv.Pooled(8, causal=causal),
        fv.Mix(fv.Linear(causal=causal, chunk=32), fv.Strided(16) & (fv.Causal() if causal else fv.Full())),
        fv.Mix(fv.Window(15, 0 if causal else 15), fv.Pooled(16, causal=causal)),
        fv.ByLength({0: fv.Causal() if causal else fv.Full(), 100: fv.Linear(causal=causal)}),
    ]
] + [fv.Linformer(600, 12)]
OTHERS += [
    method.eval()
    for causal in (True, False)
    for method in [
        fv.LSH(8, causal=causal, buckets=4),
        fv.Routing(16, 4, 8, causal=causal),
        fv.Router(16, 16, 2, causal=causal),
        fv.LearnedBlocks(4, 600, 16, causal=causal),
    ]
]
SELF_ONLY = [fv.Nystrom(16)]
# Its choice may depend on any token. At this tolerance it picks every key, by the same steps as at any other.
ADAPTIVE = [fv.Adaptive(1e-30, causal=causal, dense_below=0) for causal in (True, False)]
PATTERNS = [*BY_POSITION, fv.Rule(lambda b, h, row, j: (row - j).abs() < 10)]


def honours(method, option):
    return isinstance(method, fv.Pattern) or option in ("key_mask", "documents") or method.honours(option)


def trains(method):
    return isinstance(method, fv.Pattern) or method.has_gradients


def on_grid(*grid):
    return [fv.Neighborhood(grid, 3), fv.Axial(grid, 0), fv.Swin(grid, 4, shift=2)]


def every(methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: repr(method).partition("<f")[0])


def draw(length, device, batch=2):
    return [torch.randn(batch, heads, length, 16, device=device) for heads in (4, 2, 2)]


def with_gradients(inputs, method, weights, **options):
    leaves = [x.detach().requires_grad_(trains(method)) for x in inputs]
    out = fv.attention(*leaves, method, **options)
    return [out, *(torch.autograd.grad(out, leaves, weights) if trains(method) else [])]


@every(BY_POSITION + on_grid(15, 20) + OTHERS + ADAPTIVE)
@pytest.mark.parametrize("q_len", [1, 2, 100, 130])
def test_queries_are_the_last_positions(method, q_len, device):
    q, k, v = draw(300, device)
    assert_close(fv.attention(q[:, :, -q_len:], k, v, method), fv.attention(q, k, v, method)[:, :, -q_len:])


@every(BY_POSITION + OTHERS + SELF_ONLY + ADAPTIVE)
@pytest.mark.parametrize("where", ["left", "right", "holes"])
@pytest.mark.parametrize("length", [40, 300])
def test_padded_equals_alone_whatever_the_padding_holds(method, where, length, device):
    inputs, slot = draw(length, device), torch.arange(length, device=device)
    real = {"left": slot >= 3, "right": slot < length - 21, "holes": slot % 7 != 2}[where]
    key_mask, weights = torch.stack([real, slot >= 0]), torch.randn_like(inputs[0]) * real[:, None]
    assert fv.attention(*inputs, method, key_mask=key_mask).isfinite().all()
    for x in inputs[1:]:
        x[0, :, ~real] = torch.nan
    padded = with_gradients(inputs, method, key_mask=key_mask.long(), weights=weights)
    alone = with_gradients([x[:1, :, real] for x in inputs], method, weights=weights[:1, :, real])
    for found, expected in zip(padded, alone):
        assert_close(found[:1, :, real], expected)
    assert all((gradient[0, :, ~real] == 0).all() for gradient in padded[1:])


@every(BY_POSITION + OTHERS + SELF_ONLY + ADAPTIVE)
def test_packed_equals_alone(method, device):
    lengths = [1, 150, 1, 1, 64, 203]
    inputs = draw(sum(lengths) + 9, device, batch=1)
    # Values recur, and a padded tail follows the last document.
    documents = torch.repeat_interleave(torch.tensor([*lengths, 9]))[None].to(device) % 2
    key_mask, weights = torch.arange(sum(lengths) + 9, device=device)[None] < sum(lengths), torch.randn_like(inputs[0])
    weights *= key_mask[0, :, None]
    packed = with_gradients(inputs, method, documents=documents, key_mask=key_mask, weights=weights)
    assert all(x.isfinite().all() for x in packed)
    for q, k, v, weight, *found in zip(*(x[:, :, :-9].split(lengths, 2) for x in (*inputs, weights, *packed))):
        assert_close(found, with_gradients([q, k, v], method, weights=weight))


@every([x & fv.Causal() for x in PATTERNS + on_grid(5, 10, 10)] + [x for x in OTHERS if x.causal])
def test_causal_means_causal(method, device):
    inputs = draw(500, device)
    changed = [torch.cat([x[:, :, :333], 100 * torch.randn_like(x[:, :, 333:])], 2) for x in inputs]
    before, after = (fv.attention(*x, method)[:, :, :333] for x in (inputs, changed))
    # Later tokens move the edges of a sorted bucket's tiles, and so the order of its sums.
    assert_close(before, after, rtol=0, atol=2e-6 if isinstance(method, fv.LSH | fv.Routing) else 0)


@every(PATTERNS + OTHERS + SELF_ONLY + ADAPTIVE)
@pytest.mark.parametrize("length", [30, 300])
def test_a_row_with_no_key_gives_zeros(method, length, device):
    inputs = [x.requires_grad_(trains(method)) for x in draw(length, device)]
    key_mask = torch.tensor([[False], [True]], device=device).expand(2, length)
    found = fv.attention(*inputs, method, key_mask=key_mask, return_lse=honours(method, "return_lse"))
    found = found if isinstance(found, tuple) else (found,)
    assert all((x[0] == empty).all() for x, empty in zip(found, [0, -torch.inf]))
    for gradient in torch.autograd.grad(found, inputs, list(map(torch.ones_like, found))) if trains(method) else []:
        assert (gradient[0] == 0).all() and gradient[1].isfinite().all()


@every(PATTERNS + on_grid(10, 20) + OTHERS + SELF_ONLY + ADAPTIVE)
@pytest.mark.parametrize("option", ["bias", "key_mask", "documents", "scale", "softcap", "sink_logits", "dropout_p"])
def test_nothing_is_ignored(method, option, device):
    inputs, slot = draw(200, device), torch.arange(200, device=device).expand(2, -1)
    values = {"key_mask": slot > 2, "documents": slot > 2, "sink_logits": torch.full((4,), 5.0, device=device)}
    values["bias"] = fv.ALiBi(4, [1.0] * 4)
    if not honours(method, option):
        with pytest.raises(ValueError, match=rf"^{type(method).__name__}\(.* cannot honour {option}"):
            fv.attention(*inputs, method, **{option: values.get(option, 0.5)})
        return
    plain, changed = fv.attention(*inputs, method), fv.attention(*inputs, method, **{option: values.get(option, 0.5)})
    assert (plain - changed)[:, :, 3:].abs().max() > 0.01


@every(PATTERNS + on_grid(100, 140) + OTHERS + SELF_ONLY + ADAPTIVE)
def test_no_allocation_of_all_pairs(method, device):
    length = 14000
    if isinstance(method, fv.Linformer):
        method = fv.Linformer(length, 12)
    elif isinstance(method, fv.LearnedBlocks):
        method = fv.LearnedBlocks(1, length, causal=method.causal)
    q = torch.randn(1, 1, length, 16, device=device)
    key_mask = torch.arange(length, device=device)[None] > 4
    peak = peak_bytes(lambda: with_gradients([q] * 3, method, weights=q, key_mask=key_mask), q.device)
    assert peak < length**2 // 2
