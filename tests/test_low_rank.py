"""`Linformer`, `Nystrom` and `Pooled` against their formulas, one document at a time."""

import random

import low_rank_oracle as formulas
import pytest
import torch
from checks import assert_as_accurate
from oracle import dense_attention, documents_of
from strategies import Case, draw_case
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import foveate as fv
from foveate.analysis.measuring import peak_bytes
from foveate.methods.linformer import Linformer
from foveate.methods.nystrom import Nystrom
from foveate.methods.pooled import Pooled

KINDS = ["linformer", "nystrom", "pooled", "causal pooled"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def build(kind, size, longest):
    if kind == "linformer":
        return Linformer(longest, size)
    return Nystrom(size) if kind == "nystrom" else Pooled(size, causal=kind == "causal pooled")


def draw(length, batch=2, size=8, **options):
    return [torch.randn(batch, heads, length, size, **options) for heads in (4, 2, 2)]


def with_gradients(attend, inputs, method, upstream):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = attend(*leaves)
    upstream = [gradient.to(output) for gradient, output in zip(upstream, outputs)]
    return [*outputs, *torch.autograd.grad(outputs, [*leaves, *method.parameters()], upstream, materialize_grads=True)]


def documents_in(case, method):
    """Each document's sequence, the rows whose outputs are specified, and its real keys."""
    voids = method.causal or isinstance(method, Nystrom)
    parts = documents_of(case.batch, case.q_len, case.kv_len, case.key_mask, case.documents, voids)
    return [(b, rows[:, 0], keys) for b, rows, _, _, keys, _ in parts]


def by_formula(method, documents, q, k, v, sink_logits=None, scale=None, softcap=None):
    out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_zeros(q.shape[:3])
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    for b, rows, keys in documents:
        own = q[b, None, :, rows], k[b, None, :, keys], v[b, None, :, keys]
        if isinstance(method, Nystrom):
            out[b, :, rows] = formulas.nystrom(method, *own, scale)[0]
        else:
            reduced = (formulas.mixtures if isinstance(method, Linformer) else formulas.summaries)(method, *own)
            out[b, :, rows], lse[b, :, rows] = (
                x[0] for x in dense_attention(own[0], *reduced, scale, softcap, sink_logits)
            )
    return out, lse


def check(method, case, dtype=torch.float64, device="cpu", sizes=(8, 8), sinks=False, lse=False, **scoring):
    """The output, lse and every gradient, with NaN in the padding."""
    documents, specified = documents_in(case, method), torch.zeros(case.batch, case.heads, case.q_len, dtype=torch.bool)
    for b, rows, _ in documents:
        specified[b, :, rows] = True
    shapes = [(case.q_len, case.heads, sizes[0]), *((case.kv_len, case.kv_heads, size) for size in sizes)]
    inputs = [(torch.randn(case.batch, *shape) + 0.5).to(dtype).transpose(1, 2) for shape in shapes]
    inputs += [torch.randn(case.heads).to(dtype)] * sinks
    upstream = [torch.randn(*specified.shape, sizes[1]).to(dtype), torch.randn(specified.shape).to(dtype)][: 1 + lse]

    def only_specified(outputs):
        return [x.cpu().where(specified[..., None] if x.ndim == 4 else specified, 0) for x in outputs[: 1 + lse]]

    # Some padded queries stay finite, since a method that voids no query must answer them.
    poisoned = torch.tensor(False)
    if case.key_mask is not None and case.q_len == case.kv_len and not isinstance(case.documents, tuple):
        poisoned = (~case.key_mask & (torch.arange(case.q_len) % 2 == 0))[:, None, :, None]

    def oracle(q, *others):
        return only_specified(by_formula(method, documents, q.masked_fill(poisoned, 0), *others, **scoring))

    def library(q, k, v, sink_logits=None):
        call = case.to(device)
        options = {"key_mask": call.key_mask, "documents": call.documents, "sink_logits": sink_logits}
        found = fv.attention(q, k, v, method, return_lse=lse, **options, **scoring)
        found = found if lse else (found,)
        assert found[0].dtype == dtype and found[0].isfinite().all()
        return only_specified(found)

    exact, plain = (with_gradients(oracle, x, method, upstream) for x in ([x.double() for x in inputs], inputs))
    if case.key_mask is not None:
        inputs[0] = inputs[0].masked_fill(poisoned, torch.nan)
        inputs[1:3] = [x.masked_fill(~case.key_mask[:, None, :, None], torch.nan) for x in inputs[1:3]]
    found = with_gradients(library, [x.to(device) for x in inputs], method, upstream)
    names = ["out", *["lse"] * lse, "d_q", "d_k", "d_v", *["d_sinks"] * sinks, *dict(method.named_parameters())]
    for name, *versions in zip(names, found, plain, exact, strict=True):
        assert_as_accurate(*versions, name)


@every_kind
@pytest.mark.parametrize("seed", range(50))
def test_drawn_calls_match_the_formula(kind, seed):
    case, choose = draw_case(seed, 90), random.Random(-seed).choice
    method = build(kind, choose([1, 3, 4, 8, 16, 70]), case.kv_len + choose([0, 5])).double()
    options = {"sizes": choose([(8, 8), (4, 6), (24, 3)]), "scale": choose([None, 0.2])}
    if kind == "nystrom":
        case.q_len, case.documents = case.kv_len, None if isinstance(case.documents, tuple) else case.documents
    else:
        options |= {"sinks": choose([False, True]), "lse": choose([False, True]), "softcap": choose([None, 2.0])}
    check(method, case, **options)


def ragged(length=200):
    """A full row, one with holes, one with a few tokens and one with none; and documents of many lengths."""
    slot = torch.arange(length)
    key_mask = torch.stack([slot >= 0, slot % 7 != 2, slot >= length - 5, slot < 0])
    return key_mask, torch.bucketize(slot, torch.tensor([1, 2, 5, 40, 100]), right=True).expand(4, -1)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["plain", "padded", "packed"])
def test_every_dtype_and_device(kind, dtype, layout, device):
    key_mask, documents = ragged()
    case = Case(None, 4, 4, 2, 200, 200, *{"plain": [], "padded": [key_mask], "packed": [key_mask, documents]}[layout])
    # The weights stay on the CPU.
    check(build(kind, 8, 200).to(dtype), case, dtype, device, lse=kind != "nystrom")


@pytest.mark.parametrize("kind", ["linformer", "pooled", "causal pooled"])
@pytest.mark.parametrize("sinks", [False, True])
def test_pairs_of_documents_with_spare_queries_and_missing_keys(kind, sinks):
    queries = torch.repeat_interleave(torch.tensor([1, 30, 25, 2, 4]))[None]
    keys = torch.repeat_interleave(torch.tensor([40, 9, 14, 3]))[None]
    case = Case(None, 1, 4, 2, 62, 66, torch.arange(66)[None] < 63, (queries, keys))
    check(build(kind, 4, 40).double(), case, sinks=sinks, lse=True)


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("padded", [False, True])
def test_half_precision_at_65536_tokens(kind, dtype, padded, device):
    length = 65536
    method = build(kind, 16384 if "pooled" in kind else 4, length)
    q, k, v = ((torch.randn(1, 1, length, 8) + mean).to(dtype) for mean in (0, 0, 7))
    real = torch.arange(length) >= 3 * padded
    out = fv.attention(*(x.to(device) for x in (q, k, v)), method, key_mask=real[None].to(device) if padded else None)
    formula = getattr(formulas, kind.split()[-1])
    exact = formula(method, *(x[:, :, real].double() for x in (q, k, v)), None)
    # One rounding of the summaries, and one of the output.
    assert (out.cpu()[:, :, real] - exact).abs().max() <= 2 * torch.finfo(dtype).eps * exact.abs().max()


@every_kind
def test_autocast_and_checkpointing_change_nothing(kind, device):
    method, inputs = build(kind, 8, 200).to(device), draw(200, 4, device=device)
    key_mask, documents = (x.to(device) for x in ragged())

    def attend(*inputs):
        return [fv.attention(*inputs, method, key_mask=key_mask, documents=documents)]

    def mixed(*inputs):
        with torch.autocast(device, torch.float16):
            return checkpoint(attend, *inputs, use_reentrant=False)

    upstream = [torch.randn_like(inputs[0])]
    expected = with_gradients(lambda *inputs: attend(*(x.half() for x in inputs)), inputs, method, upstream)
    found = with_gradients(mixed, inputs, method, upstream)
    assert torch.equal(found[0], expected[0])
    assert_close([x.half() for x in found], [x.half() for x in expected])


@every_kind
@pytest.mark.parametrize("packs", [False, True])
def test_compiles(kind, packs, device):
    method, inputs = build(kind, 8, 200).to(device), draw(200, 4, device=device)
    key_mask, documents = (x.to(device) for x in ragged())

    def attend(*inputs):
        return [fv.attention(*inputs, method, key_mask=key_mask, documents=documents if packs else None)]

    torch.compiler.reset()
    compiled, upstream = torch.compile(attend, fullgraph=True, backend="eager"), [torch.randn_like(inputs[0])]
    assert_close(*(with_gradients(function, inputs, method, upstream) for function in (compiled, attend)))


@every_kind
def test_many_tiny_documents_beside_a_long_one_take_little_memory(kind):
    method, q = build(kind, 64, 2000), torch.randn(1, 1, 6000, 32, requires_grad=True)
    documents = torch.arange(6000).clamp(max=4000)[None]
    peak = peak_bytes(lambda: fv.attention(q, q, q, method, documents=documents).sum().backward(), q.device)
    # A summary for each unit of rank, or a block's worth of padding, for each document would take 43 times `q`.
    assert peak < 25 * q.nbytes


@pytest.mark.parametrize("kind", ["linformer", "pooled", "causal pooled"])
@pytest.mark.parametrize("length", [5, 40])
def test_dropout_is_seeded_and_unbiased(kind, length):
    method, inputs = build(kind, 2, length), [x.expand(2000, -1, -1, -1) for x in draw(length, 1)]

    def dropped():
        torch.manual_seed(1)
        return fv.attention(*inputs, method, dropout_p=0.5)

    out, plain = dropped(), fv.attention(*(x[:1] for x in inputs), method)
    assert torch.equal(out, dropped()) and out.std(0).max() > 0.1
    assert ((out.mean(0) - plain).abs() <= 6 * out.std(0) / 2000**0.5).all()


def test_causal_pooled_decodes_and_ignores_later_tokens(device):
    method, (q, k, v) = Pooled(4, causal=True), draw(14, 4, device=device)
    key_mask, documents = (x.to(device) for x in ragged(14))
    whole = fv.attention(q, k, v, method, key_mask=key_mask, documents=documents)
    for end in range(1, 15):
        inputs = q[:, :, end - 1 : end], k[:, :, :end], v[:, :, :end]
        step = fv.attention(*inputs, method, key_mask=key_mask[:, :end], documents=documents[:, :end])
        assert_close(step, whole[:, :, end - 1 : end])


def test_nystrom_is_exact_for_a_short_sequence_in_a_padded_batch():
    inputs, key_mask = draw(50, dtype=torch.float64), torch.arange(50) < torch.tensor([[50], [16]])
    alone = fv.attention(*(x[1:, :, :16] for x in inputs))
    assert_close(fv.attention(*inputs, Nystrom(16), key_mask=key_mask)[1:, :, :16], alone)


def test_nystrom_matches_nystromformer():
    modeling = pytest.importorskip("transformers.models.nystromformer.modeling_nystromformer")
    config = modeling.NystromformerConfig(
        hidden_size=32, num_attention_heads=4, num_landmarks=8, segment_means_seq_len=96
    )
    layer, x = modeling.NystromformerSelfAttention(config).double().eval(), torch.randn(2, 96, 32).double() * 3
    # Its default start shares one scale among all sequences and heads.
    layer.conv_kernel_size, layer.init_option = None, "exact"
    inputs = [part(x).unflatten(2, (4, 8)).transpose(1, 2) for part in (layer.query, layer.key, layer.value)]
    assert_close(fv.attention(*inputs, Nystrom(8)).transpose(1, 2).flatten(2), layer(x)[0])


@every_kind
def test_state_and_repr_round_trip(kind):
    method, inputs = build(kind, 4, 30), draw(30)
    twin = eval(repr(method))
    twin.load_state_dict(method.state_dict())
    assert torch.equal(fv.attention(*inputs, method), fv.attention(*inputs, twin))
    assert list(method.state_dict()) == ["key_projection", "value_projection"] * (kind == "linformer")


def test_linformer_limits_real_tokens_and_not_slots():
    method, (key_mask, documents) = Linformer(100, 4).double(), ragged()
    check(method, Case(None, 4, 4, 2, 200, 200, key_mask & (torch.arange(200) % 2 == 1)))
    check(method, Case(None, 4, 4, 2, 200, 200, None, documents))
    for options in ({}, {"key_mask": key_mask}, {"documents": documents > 99}):
        with pytest.raises(ValueError, match=r"max_length=100 .* has 200"):
            fv.attention(*draw(200, 4), method, **options)


def test_bad_arguments():
    q, k, v = draw(20)
    documents = torch.zeros(2, 20, dtype=torch.long)
    for error, message, attempt in [
        (ValueError, "Linformer's rank", lambda: Linformer(8, 0)),
        (TypeError, "Linformer's max_length", lambda: Linformer(8.0, 2)),
        (ValueError, "weights in a tensor", lambda: Linformer(2**20, 2**20)),
        (ValueError, "Nystrom's landmarks", lambda: Nystrom(0)),
        (ValueError, "Pooled's block", lambda: Pooled(-1, causal=True)),
        (TypeError, "Pooled's causal", lambda: Pooled(4, causal=1)),
        (ValueError, "self-attention, not for 3 queries", lambda: fv.attention(q[:, :, :3], k, v, Nystrom(4))),
        (ValueError, "not a pair", lambda: fv.attention(q, k, v, Nystrom(4), documents=(documents, documents))),
        (ValueError, "cannot honour return_lse", lambda: fv.attention(q, k, v, Nystrom(4), return_lse=True)),
        (ValueError, "cannot honour bias", lambda: fv.attention(q, k, v, Linformer(20, 4), bias=fv.ALiBi(4))),
        (ValueError, "cannot honour bias", lambda: fv.attention(q, k, v, Pooled(4, causal=True), bias=fv.ALiBi(4))),
    ]:
        with pytest.raises(error, match=message):
            attempt()
