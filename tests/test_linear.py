"""Linear attention and the hybrids against their quadratic formulas, and against independent facts."""

import itertools
import math
import random

import pytest
import torch
from checks import assert_as_accurate
from method_oracle import check_method, formula, kernel
from strategies import Case, draw_case
from torch.testing import assert_close

import foveate as fv
from foveate.engine.scanning import scan
from foveate.features import Exp, Polynomial
from foveate.kernels.cpu.scan import cutting
from foveate.kernels.scanning import Scan
from foveate.methods import mapped

pytestmark = pytest.mark.usefixtures("poisoned_memory")
DTYPES = [torch.float64, torch.float64, torch.float32, torch.bfloat16, torch.float16]


def shifted_square(x):
    return torch.cat([x + 0.5, x[..., :3] - 1], -1).square()


def draw_method(draw, case, causal, depth=1):
    def features():
        return draw.choice(["elu", "elu", "relu", Exp(8), Exp(8, 20), Polynomial(), shifted_square])

    def size():
        return draw.choice([1, 2, 7, 32, 64, 100])

    def linear():
        decays = [None, None, 0.9, [draw.uniform(0.3, 1) for _ in range(draw.choice([case.heads, case.kv_heads]))]]
        decay, chunk = draw.choice(decays) if causal else None, draw.choice([None, None, size()])
        return fv.Linear(features(), causal=causal, decay=decay, chunk=chunk)

    def part():
        pattern = draw.choice([fv.Causal(), fv.Window(size(), 0)] if causal else [fv.Full(), fv.Strided(size())])
        return draw.choice([pattern, fv.Pooled(size(), causal=causal), draw_method(draw, case, causal, depth - 1)])

    def mix():
        method = fv.Mix(*(part() for _ in range(draw.randint(1, 3))))
        torch.nn.init.normal_(method.logits)
        return method

    return draw.choice(
        [
            linear,
            linear,
            lambda: fv.Performer(8, draw.choice([5, 24]), causal=causal),
            lambda: fv.LocalLinear(size(), features(), causal=causal),
            *[mix, lambda: fv.ByLength({0: part(), size(): part(), draw.randint(101, 200): part()})] * depth,
        ]
    )()


@pytest.mark.parametrize("seed", range(300))
def test_drawn_calls(seed, device, monkeypatch):
    case, draw = draw_case(seed, 300), random.Random(seed)
    if seed % 2:
        # As many spans and pieces as a long sequence has.
        monkeypatch.setattr(cutting, "ELEMENTS_PER_THREAD", 2**13)
        monkeypatch.setattr(mapped, "PIECE", {"cpu": 1, "cuda": 1})
        monkeypatch.setattr(mapped, "SMALL", (0, 0))
        monkeypatch.setattr(mapped, "SMALL_POLYNOMIAL", (0, 0))
    method, dtype = draw_method(draw, case, draw.random() < 0.5), draw.choice(DTYPES[2 * (device != "cpu") :])
    scale = draw.choice([None, 0.2, -0.3]) if method.honours("scale") else None
    check_method(method, case, dtype, device, value_size=draw.choice([None, 5]), scale=scale)


SCANNED = [
    method
    for causal in (True, False)
    for method in [
        fv.Linear(causal=causal),
        fv.Linear(causal=causal, chunk=48),
        fv.Linear(Polynomial(c=25), causal=causal, decay=0.99 if causal else None),
        fv.Performer(8, 16, causal=causal),
    ]
]


@pytest.mark.parametrize("method", SCANNED, ids=repr)
@pytest.mark.parametrize("lengths", [[9, 20, 11], [300, 500, 333]])
@pytest.mark.parametrize(("spoiled", "value"), [(0, torch.nan), (1, torch.inf), (2, torch.nan)])
def test_a_nan_stays_in_its_document(method, lengths, spoiled, value):
    def with_gradients(inputs, **options):
        out = fv.attention(*(leaves := [x.clone().requires_grad_() for x in inputs]), method, **options)
        return [out, *torch.autograd.grad(out.square().sum(), leaves)]

    inputs = torch.randn(3, 2, 2, sum(lengths), 8, dtype=torch.float64)
    inputs[spoiled, 1, 0, lengths[0] + lengths[1] - 4] = value
    packed = with_gradients(inputs, documents=torch.repeat_interleave(torch.tensor(lengths)).expand(2, -1))
    for number, (own, *found) in enumerate(zip(inputs.split(lengths, 3), *(x.split(lengths, 2) for x in packed))):
        if number == 1:
            assert found[0][1].isnan().any() and found[0][0].isfinite().all()
        else:
            assert_close(found, with_gradients(own))


@pytest.mark.parametrize(("degree", "size"), [(2, 1), (2, 7), (2, 8), (4, 5), (4, 6), (6, 3), (8, 2)])
@pytest.mark.parametrize("c", [0, 2.5])
def test_polynomial_features_give_the_true_kernel(degree, size, c):
    features, (q, k) = Polynomial(degree, c), torch.randn(2, 9, size, dtype=torch.float64)
    assert features(q).shape == (9, features.width(size))
    assert_close(features(q) @ features(k).T, (q @ k.T + c) ** degree)
    assert torch.autograd.gradcheck(features, q[:1].clone().requires_grad_(), fast_mode=True)


def test_exp_is_its_formula():
    features, (q, k) = Exp(8, 12), torch.randn(2, 9, 8)
    assert_close(features(q) @ features(k).T, kernel(features, q, k))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("features", ["elu", "identity"])
def test_gradcheck_through_the_mass_and_the_state(causal, features):
    q, k, v, state = (torch.rand(1, *x, dtype=torch.float64) for x in [(2, 70, 2), (1, 70, 2), (1, 70, 1), (1, 2, 2)])
    gates = -torch.rand(1, 1, 70, dtype=torch.float64).div(9).index_fill(2, torch.tensor([66]), torch.inf)
    inputs = [x.requires_grad_() for x in (q - (features == "elu") / 2, k, v, state)]
    for length in (65, 70):
        options = Scan(features, causal, gates=gates[..., :length])

        def attend(q, k, v, state, length=length, options=options):
            return scan(q[:, :, :length], k[:, :, :length], v[:, :, :length], state, options)

        assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


def test_prefill_and_then_single_tokens_equal_one_call(device):
    q, k, v = (torch.randn(2, heads, 150, 16, device=device) for heads in (4, 2, 2))
    gates, state, outs = -torch.rand(1, 2, 150, device=device) / 9, None, []
    for *tokens, part in zip(*(x.split([70, 77, 1, 1, 1], 2) for x in (q, k, v, gates))):
        out, _, state = scan(*tokens, state, Scan("elu", True, gates=part))
        outs.append(out)
    whole, _, last = scan(q, k, v, None, Scan("elu", True, gates=gates))
    assert_close([torch.cat(outs, 2), state], [whole, last])


@pytest.mark.filterwarnings("ignore")
def test_the_causal_scan_matches_flash_linear_attention():
    reference = pytest.importorskip("fla.ops.linear_attn.naive").naive_chunk_linear_attn
    inputs, upstream = [torch.randn(2, 3, 256, 32, requires_grad=True) for _ in range(3)], torch.randn(2, 3, 256, 32)
    q, k, v = (x.transpose(1, 2) for x in inputs)
    expected = reference(*(torch.nn.functional.elu(x) + 1 for x in (q, k)), v, normalize=True).transpose(1, 2)
    found = fv.attention(*inputs, fv.Linear(causal=True))
    assert_close(*([x, *torch.autograd.grad(x, inputs, upstream)] for x in (found, expected)))


LONG = [
    fv.Linear(causal=True),
    fv.Linear(causal=False),
    fv.Linear("relu", causal=True, decay=0.01),
    fv.Linear(Exp(16), causal=True, decay=0.9999),
    fv.Linear(Polynomial(), causal=True),
    fv.Performer(16, 16, causal=True),
    fv.LocalLinear(64, causal=True),
]


@pytest.mark.parametrize("method", LONG, ids=repr)
@pytest.mark.parametrize(("dtype", "centre"), [(torch.float16, 2), (torch.bfloat16, -7)])
def test_half_precision_at_65536_tokens(method, dtype, centre, device):
    """The last rows against their formula. The sums pass float16's largest number, and elu + 1 rounds to zero."""
    centre = abs(centre) if getattr(method, "features", None) == "relu" else centre
    inputs = [(torch.randn(1, 1, 65536, 16) / 2 + offset).to(dtype) for offset in (centre, centre, 3)]
    leaves = [x.to(device).requires_grad_() for x in inputs]
    out, upstream = fv.attention(*leaves, method), torch.randn(1, 1, 65536, 16).to(dtype)
    found = [out, *torch.autograd.grad(out, leaves, upstream.to(device))]
    assert all(x.isfinite().all() for x in found)
    q, k, v = (x.detach().cpu().double() for x in leaves)
    q = q[:, :, -3:].requires_grad_()
    exact = formula(method, q, k, v)[0]
    assert_as_accurate(out[:, :, -3:], exact.to(dtype), exact)
    if isinstance(method, fv.Linear) and method.features == "elu":
        # The values' common offset cancels in this gradient, and would not if the output's rounding entered it.
        (d_q,) = torch.autograd.grad(exact, q, upstream[:, :, -3:].double())
        assert (found[1][:, :, -3:].cpu() - d_q).norm() < 0.02 * d_q.norm()


@pytest.mark.parametrize("method", [fv.Performer(8, 32, causal=True), fv.LocalLinear(9, Exp(8), causal=False)])
def test_exponential_features_neither_overflow_nor_vanish(method, device):
    """The true features are beyond float32 here."""
    q, k, v = 25 * torch.randn(3, 1, 2, 200, 8)
    found = fv.attention(q.to(device), k.to(device), v.to(device), method, scale=0.08).cpu()
    assert_close(found, formula(method, q.double(), k.double(), v.double(), scale=0.08)[0].float(), atol=0.02, rtol=0)


def test_a_zero_denominator_gives_zeros_and_no_gradient(device):
    q, k, v = (torch.randn(1, 1, 70, 8, device=device).abs().mul(s).requires_grad_() for s in (-1, 1, 1))
    out = fv.attention(q, k, v, fv.Linear("relu", causal=True))
    assert all((x == 0).all() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


@pytest.mark.parametrize(
    ("method", "size", "factor", "shift"),
    [
        (fv.Linear("relu", causal=True, decay=0.5), 8, 1, -2),
        (fv.Linear(causal=True), 8, 1, -44),
        (fv.Performer(64, causal=True), 64, 16, 0),
        (fv.Performer(64, causal=False), 64, 32, 0),
        (fv.LocalLinear(2, Exp(8), causal=True), 8, 100, 0),
    ],
    ids=repr,
)
def test_a_vanishing_mass_leaves_scaled_gradients_finite(method, size, factor, shift, device):
    q, k, v = ((torch.randn(1, 2, 1024, size, device=device) * f + shift).requires_grad_() for f in (factor, factor, 1))
    assert all(x.isfinite().all() for x in torch.autograd.grad(65536 * fv.attention(q, k, v, method).sum(), (q, k, v)))


def test_methods_built_on_the_meta_device_can_be_initialised():
    def build():
        return fv.Mix(fv.Performer(8, causal=False), fv.Linear(Exp(8), causal=False), fv.Linformer(9, 2))

    torch.manual_seed(1)
    expected = build().state_dict()
    with torch.device("meta"):
        method = build()
    torch.manual_seed(1)
    method.to_empty(device="cpu").apply(lambda module: getattr(module, "reset_parameters", int)())
    assert_close(method.state_dict(), expected)


def test_a_callable_s_own_parameters_learn_and_its_signs_count():
    weight = torch.randn(8, 8, dtype=torch.float64, requires_grad=True)
    q, k, v = torch.randn(3, 1, 2, 150, 8, dtype=torch.float64)
    for method in (fv.Linear(lambda x: x @ weight, causal=True), fv.LocalLinear(5, lambda x: x @ weight, causal=False)):
        outs = fv.attention(q, k, v, method), formula(method, q, k, v)[0]
        assert_close(*([out, *torch.autograd.grad(out.sum(), weight)] for out in outs), rtol=1e-6, atol=1e-6)


def estimates(x, y, count, features, orthogonal):
    """`count` estimates of `exp(x·y)`, each from features of its own."""
    phi = fv.Performer(len(x), count * features, causal=False, orthogonal=orthogonal).double().feature_map(1.0)
    return (phi(x) * phi(y)).view(count, features).sum(1) * count


def test_performer_is_unbiased_with_the_error_of_lemma_2_and_orthogonal_features_lower_it():
    x, y = torch.nn.functional.normalize(torch.randn(2, 8, dtype=torch.float64) + 1, dim=1) * 0.35
    count, features, exact, far = 30000, 8, math.exp(x @ y), float((x + y).square().sum())
    lemma = math.exp(far) * exact**2 * (1 - math.exp(-far)) / features
    errors = [estimates(x, y, count, features, orthogonal) - exact for orthogonal in (False, True)]
    assert all(abs(error.mean()) < 4 * math.sqrt(lemma / count) for error in errors)
    independent, orthogonal = (float(error.square().mean()) for error in errors)
    assert independent == pytest.approx(lemma, rel=0.05)
    assert orthogonal < 0.95 * independent


def test_performer_nears_softmax_attention_as_its_features_grow():
    q, k, v = torch.randn(3, 1, 2, 200, 16) / 2
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    errors = [(fv.attention(q, k, v, fv.Performer(16, n, causal=True)) - exact).norm() for n in (64, 1024, 16384)]
    assert all(later < earlier / 2 for earlier, later in itertools.pairwise(errors))


def test_performer_s_features_change_only_when_redrawn():
    inputs, method, loaded = torch.randn(3, 1, 2, 70, 8), *(fv.Performer(8, causal=True) for _ in range(2))
    first = fv.attention(*inputs, method)
    assert torch.equal(first, fv.attention(*inputs, method)) and torch.equal(first, fv.attention(*inputs, loaded))
    with torch.inference_mode():
        method.redraw()
    fv.attention(*inputs.clone().requires_grad_(), method).sum().backward()
    assert not torch.equal(first, second := fv.attention(*inputs, method))
    loaded.load_state_dict(method.state_dict())
    assert torch.equal(second, fv.attention(*inputs, loaded))


def test_a_model_s_dtype_leaves_the_decay_alone():
    inputs, method = torch.randn(3, 1, 2, 500, 8), fv.Linear(causal=True, decay=0.999)
    assert torch.equal(fv.attention(*inputs, method), fv.attention(*inputs, method.bfloat16()))
    assert not torch.equal(fv.attention(*inputs, method), fv.attention(*inputs, fv.Linear(causal=True)))


def test_by_length_passes_on_options_and_the_lse():
    q, k, v = torch.randn(3, 1, 2, 90, 8)
    options = {"bias": fv.ALiBi(2), "softcap": 3.0, "return_lse": True}
    found = fv.attention(q, k, v, fv.ByLength({0: fv.Causal(), 40: fv.Window(7, 0)}), **options)
    short, long = (fv.attention(q, k, v, pattern, **options) for pattern in (fv.Causal(), fv.Window(7, 0)))
    assert_close(list(found), [torch.cat([x[:, :, :39], y[:, :, 39:]], 2) for x, y in zip(short, long)])


def test_by_length_gives_a_method_only_the_sequences_that_it_takes():
    method = fv.ByLength({0: fv.Linformer(30, 4), 31: fv.Nystrom(8)})
    check_method(method, Case(fv.Full(), 2, 2, 1, 90, 90, torch.arange(90) < torch.tensor([[30], [90]])))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fv.Linear(), "causal"),
        (lambda: fv.Linear(causal="no"), "causal must be True or False"),
        (lambda: fv.Linear("gelu", causal=True), "'elu', 'relu' or a map of tokens, not 'gelu'"),
        (lambda: fv.LocalLinear(4, fv.Performer(8, causal=True), causal=True), "map of tokens, not Performer"),
        (lambda: fv.Linear(causal=True)(*torch.ones(3, 1, 1, 1, 1)), "write fv.attention"),
        (lambda: fv.Performer(8, causal=True, seed=10**23), "seed must be below"),
        (lambda: fv.Linear(Polynomial, causal=True), "call it"),
        (lambda: fv.Linear(lambda x: x.sum(-1), causal=True), "a feature map must"),
        (lambda: fv.Linear(causal=False, decay=0.9), "decay needs causal=True"),
        (lambda: fv.Linear(causal=True, decay=[0.5, 0]), "above 0 and at most 1"),
        (lambda: fv.Linear(causal=True, decay=math.nan), "above 0 and at most 1"),
        (lambda: fv.Linear(causal=True, decay=torch.ones(2, requires_grad=True)), "gets no gradient"),
        (lambda: fv.Linear(causal=True, decay=[0.5] * 3), "3 decays, for 2 heads"),
        (lambda: fv.Linear(causal=True, chunk=0), "chunk must be at least 1"),
        (lambda: fv.Linear(Exp(16), causal=True), "heads of size 16, but these have size 64"),
        (lambda: fv.Linear(Polynomial(4), causal=True), "features for heads of 64"),
        (lambda: Polynomial(3), "must be even"),
        (lambda: fv.Performer(16, causal=True), "heads of size 16, but these have size 64"),
        (lambda: fv.Performer(64, 10**9, causal=True), "262,144 features"),
        (lambda: fv.LocalLinear(0, causal=True), "window must be at least 1"),
        (lambda: fv.Mix(), "at least one method"),
        (lambda: fv.Mix("Causal()"), "fv.parse"),
        (lambda: fv.ByLength({8: fv.Causal()}), "length 0"),
        (lambda: fv.Causal() & fv.Nystrom(8), "make it causal"),
    ],
)
def test_bad_arguments_name_their_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fv.attention(*torch.randn(3, 1, 2, 5, 64), make())
