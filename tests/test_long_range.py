"""Global tokens and the memory, against loops over one document at a time."""

import io
import itertools
import random

import pytest
import torch
from checks import assert_as_accurate
from torch import nn
from torch.testing import assert_close

import foveate as fv

DIM = 8
KINDS = [{"count": 2}, {"count": 3, "max_documents": 30}, {"every": 1}, {"count": 2, "every": 5}]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
every_packing = pytest.mark.parametrize(("padded", "packed"), list(itertools.product([False, True], repeat=2)))


def draw(length, padded=True, packed=True, device="cpu"):
    """Three rows. With padding, the last has no real token."""
    key_mask = torch.rand(3, length, device=device) < torch.tensor([[0.9], [0.6], [0.0]], device=device)
    documents = (torch.rand(3, length, device=device) < 0.12).cumsum(1) % 2
    x = torch.randn(3, length, DIM, dtype=torch.float64 if device == "cpu" else torch.float32, device=device)
    return x, key_mask if padded else None, documents if packed else None


def each_document(x, key_mask, documents):
    """Its row, and the slots of its real tokens."""
    for row in range(len(x)):
        names = [0] * x.shape[1] if documents is None else documents[row].tolist()
        for _, run in itertools.groupby(range(len(names)), names.__getitem__):
            if slots := [slot for slot in run if key_mask is None or key_mask[row, slot]]:
                yield row, slots


def real_part(x, key_mask):
    return x if key_mask is None else x[key_mask]


def with_gradients(out, *leaves):
    return [out, *torch.autograd.grad(out.square().sum(), leaves)]


def plainly_extended(tokens, text):
    if tokens.every is None:
        return torch.cat([tokens.weight, text])
    parts = text.split(tokens.every)
    return torch.cat([torch.cat([part, tokens.weight]) if len(part) == tokens.every else part for part in parts])


def block_for(tokens, causal):
    method = fv.Window(2, 2) | tokens.pattern
    method = method & fv.Causal() if causal else method
    return fv.nn.EncoderBlock(DIM, 2, method=method, positions=fv.nn.Rotary(4), dtype=torch.float64)


@every_kind
@every_packing
@pytest.mark.parametrize("length", [0, 1, 5, 43])
def test_each_document_gets_its_own_tokens(kind, padded, packed, length, device):
    x, *packing = draw(length, padded, packed, device)
    tokens = fv.nn.GlobalTokens(DIM, **kind, device=device, dtype=x.dtype)
    extended = tokens(x.requires_grad_(), *packing)
    found = [extended.x[row, slots] for row, slots in each_document(*extended[:3])]
    expected = [plainly_extended(tokens, x[row, slots]) for row, slots in each_document(x, *packing)]
    assert_close(found, expected, rtol=0, atol=0)
    assert torch.equal(extended.text(extended.x), x)
    learned = real_part(extended.globals(extended.x), extended.globals(extended.key_mask) if padded or packed else None)
    assert (learned.reshape(-1, tokens.count, DIM) == tokens.weight).all()
    assert (extended.key_mask is None) == (not padded and not packed)
    if len(learned.flatten()):
        assert_close(*(with_gradients(torch.cat(parts), x, tokens.weight) for parts in (found, expected)))


@every_kind
def test_the_pattern_marks_the_learned_tokens(kind):
    tokens = fv.nn.GlobalTokens(DIM, **kind)
    extended = tokens(torch.randn(1, 23, DIM))
    length = extended.x.shape[1]
    is_learned = torch.isin(torch.arange(length), extended.global_slots)
    expected = is_learned.expand(length, -1) if "every" in kind else is_learned | is_learned[:, None]
    assert torch.equal(tokens.pattern.mask(length, length), expected)


@every_kind
@pytest.mark.parametrize("causal", [False, True])
def test_a_model_with_global_tokens_gives_a_document_what_it_gets_alone(kind, causal):
    tokens, (x, *packing) = fv.nn.GlobalTokens(DIM, **kind, dtype=torch.float64), draw(30)
    block = block_for(tokens, causal)

    def model(*inputs):
        extended = tokens(*inputs)
        return extended.text(block(*extended[:3]))

    out = model(x, *packing)
    for row, slots in each_document(x, *packing):
        assert_close(out[row, slots], model(x[None, row, slots])[0])


@pytest.mark.parametrize(("kind", "carries"), [({}, False), ({"every": 2}, True)], ids=str)
def test_only_tokens_within_the_text_carry_it_in_a_causal_model(kind, carries):
    tokens, x = fv.nn.GlobalTokens(DIM, **kind, dtype=torch.float64), draw(30)[0].requires_grad_()
    block, extended = block_for(tokens, causal=True), tokens(x)
    (gradient,) = torch.autograd.grad(extended.text(block(block(extended.x)))[:, 20].square().sum(), x)
    assert gradient[:, 0].any() == carries
    assert not gradient[:, 21:].any()


@every_kind
@pytest.mark.parametrize("padded_steps", [0, 2, 7])
@torch.no_grad()
def test_steps_with_a_cache_equal_one_call(kind, padded_steps):
    tokens, (x, key_mask, _) = fv.nn.GlobalTokens(DIM, **kind, dtype=torch.float64), draw(90)
    block, sizes = block_for(tokens, causal=True), [2, 9, 1, 1, 1, 70, 6]
    key_mask[:, sum(sizes[:padded_steps]) :] = True
    cache, parts = block.new_cache(3), []
    for step, mask in zip(x.split(sizes, 1), key_mask.split(sizes, 1)):
        extended = tokens(step, None if mask.all() else mask, cache=cache)
        parts.append(extended.text(block(*extended[:3], cache)))
    extended = tokens(x, key_mask)
    assert_close(torch.cat(parts, 1)[key_mask], extended.text(block(*extended[:3]))[key_mask])


@pytest.mark.parametrize(("kind", "back"), [({"count": 2}, 4), ({"count": 2, "every": 4}, 2)], ids=str)
@torch.no_grad()
def test_a_group_rolls_back_only_with_its_token(kind, back):
    tokens, x = fv.nn.GlobalTokens(DIM, **kind, dtype=torch.float64), draw(4)[0]
    block, whole = block_for(tokens, causal=True), tokens(x).x
    block(whole, cache=(cache := block.new_cache(3)))
    cache.roll_back(back)
    with pytest.raises(ValueError, match="roll back over both"):
        tokens(x, cache=cache)
    cache.roll_back(1 if "every" in kind else 2)
    kept = cache.lengths[0]
    assert torch.equal(tokens(x[:, kept:], cache=cache).x, whole[:, kept:])


def plainly_read(memory, x):
    """The documented formula, for one document."""
    normed, distance = memory.norm(x), torch.arange(len(x))[:, None] - torch.arange(len(x))
    addresses = (4 * memory.address_proj(normed)).unflatten(1, (memory.heads, -1)).softmax(2)
    weights = torch.einsum("ihs,jhs,jh->hij", addresses, addresses.roll(1, 0), memory.gate_proj(normed).sigmoid())
    weights = weights * (memory.decay ** distance.clamp(min=0).double()).to(x).tril()
    weights, values = weights[..., 1:], memory.v_proj(normed[1:]).unflatten(1, (memory.heads, -1))
    read = torch.einsum("hij,jhd->ihd", weights / (weights.sum(2, keepdim=True) + 0.1), values)
    return x + memory.o_proj(read.flatten(1))


def in_segments(memory, sizes, x, key_mask=None, documents=None):
    state, parts = None, []
    cut = [[None] * len(sizes) if whole is None else whole.split(sizes, 1) for whole in (x, key_mask, documents)]
    for segment, *packing in zip(*cut):
        out, state = memory(segment, state, *packing)
        parts.append(out)
    return torch.cat(parts, 1), state


@every_packing
@pytest.mark.parametrize("decay", [1.0, 0.9])
@pytest.mark.parametrize("sizes", [[150], [1, 0, 70, 1, 1, 13, 64]], ids=str)
def test_the_memory_follows_its_formula_however_it_is_cut(padded, packed, decay, sizes, device):
    x, key_mask, documents = draw(150, padded, packed, device)
    memory = fv.nn.Memory(DIM, 2, slots=5, decay=decay, device=device, dtype=x.dtype)
    leaves = x.requires_grad_(), *memory.parameters()

    def expected(memory, x):
        parts = [plainly_read(memory, x[row, slots]) for row, slots in each_document(x, key_mask, documents)]
        return with_gradients(torch.cat(parts), x, *memory.parameters())

    out, _ = in_segments(memory, sizes, x.where(key_mask[..., None], torch.nan) if padded else x, key_mask, documents)
    found, plain = with_gradients(real_part(out, key_mask).view(-1, DIM), *leaves), expected(memory, x)
    for versions in zip(found, plain, expected(memory.double(), x.double())):
        assert_as_accurate(*versions, terms=450)


@pytest.mark.parametrize("seed", range(8))
def test_any_cuts_leave_the_same_state(seed):
    torch.manual_seed(seed)
    memory, inputs = fv.nn.Memory(DIM, 2, slots=3, decay=0.8, dtype=torch.float64), draw(40)
    edges = [0, *sorted(random.Random(seed).choices(range(41), k=9)), 40]
    sizes = [stop - start for start, stop in itertools.pairwise(edges)]
    assert_close(in_segments(memory, sizes, *inputs)[1], memory(inputs[0], None, *inputs[1:])[1])


def test_a_state_detaches_resets_and_is_saved():
    memory, (earlier, x) = fv.nn.Memory(DIM, 2, dtype=torch.float64), draw(20)[0].chunk(2, 1)
    _, state = memory(earlier.requires_grad_())
    out, later = memory(x, state)
    assert [part.untyped_storage().nbytes() for part in later] == [part.nbytes for part in memory.new_state(3)]
    assert torch.autograd.grad(out.sum(), earlier)[0].any()
    detached = memory(x, state.detach())[0]
    assert torch.equal(detached, out)
    assert torch.autograd.grad(detached.sum(), earlier, allow_unused=True) == (None,)

    rows = torch.tensor([False, True, False])
    assert_close(memory(x, state.reset(rows))[0], memory(x)[0].where(rows[:, None, None], out))
    torch.save(state._asdict(), file := io.BytesIO())
    assert torch.equal(memory(x, fv.nn.MemoryState(**torch.load(io.BytesIO(file.getvalue()))))[0], out)


def test_the_memory_learns_to_recall_from_an_earlier_segment():
    embedding, memory, head = nn.Embedding(64, 32), fv.nn.Memory(32, 2), nn.Linear(32, 64)
    optimizer = torch.optim.Adam(nn.ModuleList([embedding, memory, head]).parameters(), 1e-2)
    for _ in range(100):
        keys, values = torch.rand(16, 32).argsort(1)[:, :4], torch.randint(32, 64, (16, 4))
        _, state = memory(embedding(torch.stack([keys, values], 2).flatten(1)))
        logits = head(memory(embedding(keys.flip(1)), state)[0]).flip(1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.mT, values).backward()
        optimizer.step()
    assert (logits.argmax(2) == values).float().mean() > 0.9


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.tokens, self.memory = fv.nn.GlobalTokens(DIM, **kind), fv.nn.Memory(DIM, 2, slots=6, decay=0.99)
        self.attention = fv.nn.Attention(DIM, 2, method=fv.Causal() & (fv.Window(5, 0) | self.tokens.pattern))

    def forward(self, x, state, key_mask=None, documents=None):
        extended = self.tokens(x, key_mask, documents)
        x = extended.text(self.attention(extended.x, None, *extended[1:3]))
        return self.memory(x, state, key_mask, documents)


@pytest.mark.parametrize("kind", KINDS[1::2], ids=str)
def test_both_compile_whole(kind, device):
    torch.compiler.reset()
    model = Model(kind).to(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    state = model.memory.new_state(3)
    for stance in ("default", "fail_on_recompile"):
        x, *packing = draw(41, device=device)
        with torch.compiler.set_stance(stance):
            found, expected = (run(x.float(), state, *packing) for run in (compiled, model))
        assert_close(*([*with_gradients(out, *model.parameters()), last] for out, last in (found, expected)))
        state = found[1].detach()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_stays_finite_with_sharp_addresses(dtype, autocast, device):
    model, (x, key_mask, _) = Model(KINDS[3]), draw(300, device=device)
    model.to(device, own := torch.float32 if autocast else dtype).memory.address_proj.weight.data *= 30
    with torch.autocast(device, dtype, enabled=autocast):
        out, state = in_segments(model, [200, 100], x.to(own), key_mask)
    assert (out.dtype, state.sums.dtype) == (dtype, torch.float32)
    gradients = torch.autograd.grad(out.float().square().mean(), list(model.parameters()))
    assert all(part.isfinite().all() for part in [out, *state, *gradients])


def test_state_dicts_keep_their_released_form():
    model, other, x = Model(KINDS[3]), Model(KINDS[3]), torch.randn(2, 20, DIM)
    assert {name: x.shape for name, x in model.tokens.state_dict().items()} == {"weight": (2, 8)}
    assert {name: x.shape for name, x in model.memory.state_dict().items()} == {
        **{"norm.weight": (8,), "norm.bias": (8,), "address_proj.weight": (12, 8)},
        **{"gate_proj.weight": (2, 8), "gate_proj.bias": (2,)},
        **{"v_proj.weight": (8, 8), "v_proj.bias": (8,), "o_proj.weight": (8, 8), "o_proj.bias": (8,)},
    }
    state = model.memory.new_state(3)._asdict()
    assert {name: x.shape for name, x in state.items()} == {
        "sums": (3, 2, 6, 5),
        "address": (3, 2, 6),
        "document": (3,),
    }
    other.load_state_dict(model.state_dict())
    assert_close(other(x, None), model(x, None), rtol=0, atol=0)


X, TWO_DOCUMENTS = torch.zeros(1, 2, DIM), torch.tensor([[0, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fv.nn.GlobalTokens(DIM, 0), "count must be at least 1"),
        (lambda: fv.nn.GlobalTokens(DIM, 2**30), "weights in a tensor"),
        (lambda: fv.nn.GlobalTokens(DIM, every=0), "every must be at least 1"),
        (lambda: fv.nn.GlobalTokens(DIM, every=2, max_documents=2), "applies to tokens at the front"),
        (lambda: fv.nn.GlobalTokens(DIM, max_documents=1)(X, None, TWO_DOCUMENTS), "more than max_documents=1"),
        (lambda: fv.nn.GlobalTokens(DIM)(X, None, (TWO_DOCUMENTS, TWO_DOCUMENTS)), "one tensor"),
        (lambda: fv.nn.GlobalTokens(DIM)(X[0]), r"x must be \(batch, length, 8\)"),
        (lambda: fv.nn.GlobalTokens(DIM)(X).text(X), "the extended"),
        (lambda: fv.nn.Memory(DIM, 3), "must divide"),
        (lambda: fv.nn.Memory(DIM, 2, slots=0), "slots must be at least 1"),
        (lambda: fv.nn.Memory(DIM, 2, decay=0), "decay must be above 0"),
        (lambda: fv.nn.Memory(DIM, 2)(X, TWO_DOCUMENTS), "must be a MemoryState"),
        (lambda: fv.nn.Memory(DIM, 2)(X, fv.nn.Memory(DIM, 2).new_state(2)), "need a state whose sums"),
        (lambda: fv.nn.Memory(DIM, 2)(X, None, torch.ones(1, 3)), "key_mask must be"),
        (lambda: fv.nn.Memory(DIM, 2)(X, None, None, (TWO_DOCUMENTS, TWO_DOCUMENTS)), "one tensor"),
        (lambda: fv.nn.Memory(DIM, 2).new_state(2).reset(torch.tensor([0, 1])), "takes a bool tensor"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
