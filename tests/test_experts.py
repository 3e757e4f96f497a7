"""The mixture of heads, against a formula that gathers every token's own weights."""

import copy

import pytest
import torch
from checks import assert_as_accurate
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import foveate as fv
from foveate.nn import routed

DIM = 16


def mixture(heads=4, experts=5, dtype=torch.float64, **options):
    layer = fv.nn.MixtureOfHeads(DIM, heads, experts=experts, dtype=dtype, **options)
    for bias in (layer.q_bias, layer.o_bias):
        if bias is not None:
            nn.init.normal_(bias)
    return layer


def draw(length, batch=2):
    return torch.randn(batch, length, DIM, dtype=torch.float64)


def with_gradients(out, x, module):
    return [out, *torch.autograd.grad(out.square().sum(), [x, *module.parameters()])]


def plainly(layer, x, context=None, weigh=lambda scores: scores.softmax(-1)):
    source, out = x if context is None else context, 0 if layer.o_bias is None else layer.o_bias
    group = layer.heads // layer.top_k // layer.kv_heads
    k, v = (
        projection(source).unflatten(2, (layer.kv_heads, -1)).repeat_interleave(group, 2)
        for projection in (layer.k_proj, layer.v_proj)
    )
    ranked = layer.router(x).sort(descending=True)
    for score, expert in zip(*(part.unbind(2)[: layer.top_k] for part in ranked)):
        q = torch.einsum("bid,bidw->biw", x, layer.q_weight[expert])
        q = (q if layer.q_bias is None else q + layer.q_bias[expert]).unflatten(2, (-1, layer.head_dim))
        weights = weigh(torch.einsum("bihd,bjhd->bhij", q, k) * layer.head_dim**-0.5)
        read = torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)
        out = out + 2 * score.sigmoid()[..., None] * torch.einsum("biw,biwd->bid", read, layer.o_weight[expert])
    return out


def check(layer, x, context=None, **options):
    found = with_gradients(layer(x.requires_grad_(), context), x, layer)
    plain = with_gradients(plainly(layer, x, context, **options), x, layer)
    layer, x, context = copy.deepcopy(layer).double(), x.double(), None if context is None else context.double()
    for versions in zip(found, plain, with_gradients(plainly(layer, x, context, **options), x, layer)):
        assert_as_accurate(*versions, terms=x.numel())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 1, "kv_heads": 2},
        {"top_k": 4, "experts": 4, "bias": False},
        {"heads": 12, "top_k": 3, "kv_heads": 2, "head_dim": 3},
        {"experts": 200},
    ],
    ids=str,
)
@pytest.mark.parametrize("length", [1, 37])
def test_it_follows_the_formula(options, length, device):
    dtype = torch.float64 if device == "cpu" else torch.float32
    check(mixture(**options, dtype=dtype, device=device), draw(length).to(device, dtype))


def test_a_pattern_and_a_context_follow_the_formula():
    hidden = ~torch.ones(20, 20, dtype=torch.bool).tril().triu(-3)
    check(mixture(method=fv.Window(3, 0)), draw(20), weigh=lambda x: x.masked_fill(hidden, -torch.inf).softmax(-1))
    check(mixture(context_dim=6), draw(5), draw(9)[..., :6])


@pytest.mark.parametrize("experts", [3, 50])
@pytest.mark.parametrize("top_k", [1, 2])
def test_the_grouped_kernel_follows_the_formula(experts, top_k, monkeypatch, device):
    monkeypatch.setattr(routed, "has_grouped_kernel", lambda x, width: True)
    layer = mixture(experts=experts, top_k=top_k, dtype=torch.float32, device=device)
    check(layer, draw(11).to(device, torch.float32))


@pytest.mark.parametrize("grouped", [False, True])
def test_products_in_bfloat16(grouped, monkeypatch, device):
    monkeypatch.setattr(routed, "has_grouped_kernel", lambda x, width: grouped)
    x, weight = torch.randn(21, 16, device=device).bfloat16(), torch.randn(9, 16, 8, device=device).bfloat16().float()
    choices, results = torch.randint(1, 8, (21,), device=device), []
    for product, dtype in [
        (lambda x, weight: routed.routed_product(x, weight, routed.Routes.of(choices, 9), 21), torch.bfloat16),
        *((lambda x, weight: (x[:, None] @ weight[choices].to(x))[:, 0], x) for x in (torch.bfloat16, torch.float64)),
    ]:
        leaves = x.to(dtype).requires_grad_(), weight.clone().requires_grad_()
        out = product(*leaves)
        results.append([out, *(part.to(dtype) for part in torch.autograd.grad(out, leaves, x[:, :8].to(dtype)))])
    for versions in zip(*results):
        assert_as_accurate(*versions)


METHODS = ["Window(6, 0)", "Linear(causal=True)", "LocalLinear(4, causal=True)", "LSH(4, causal=True, buckets=2)"]


@pytest.mark.parametrize("text", METHODS)
@torch.no_grad()
def test_any_method_is_causal_packs_and_generates(text):
    layer, x = mixture(method=fv.parse(text), positions=fv.nn.Rotary(4), qk_norm=True, kv_heads=1), draw(30)
    block, slot = fv.nn.EncoderBlock(DIM, 4, attention=layer, dtype=x.dtype).eval(), torch.arange(30).expand(2, -1)
    out, cache = block(x), block.new_cache(2)
    assert_close(block(x[:, :11]), out[:, :11])
    assert_close(torch.cat([block(step, cache=cache) for step in x.split([20, 1, 1, 8], 1)], 1), out)
    packed = block(x.masked_fill((slot < 3)[..., None], torch.nan), slot >= 3, slot // 17)
    assert_close(packed[:, 3:], torch.cat([block(x[:, 3:17]), block(x[:, 17:])], 1))


@torch.no_grad()
def test_a_cache_keeps_a_context_and_queries_go_by_rank():
    layer, x, context = mixture(), draw(4), draw(9)
    cache = layer.new_cache(2)
    steps = layer(x[:, :3], context, cache=cache), layer(x[:, 3:], cache=cache)
    assert_close(torch.cat(steps, 1), plainly(layer, x, context))
    best = layer.router(x).argmax(2)
    expected = (x[:, :, None] @ layer.q_weight[best])[:, :, 0] + layer.q_bias[best]
    assert_close(layer.project(x, None, None, None, None)[0][:, ::2].transpose(1, 2).flatten(2), expected)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_tokens(shape):
    layer, x = mixture(), draw(*shape).requires_grad_()
    out, *gradients = with_gradients(layer(x) + fv.nn.balancing_loss(layer, x), x, layer)
    assert out.shape == x.shape
    assert not any(gradient.any() for gradient in gradients)


class Products(TorchDispatchMode):
    """Counts multiplications, within our operators too."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name() in ("foveate::routed", "foveate::routed_backward"):
            with self:
                return (routed._forward if len(args) == 5 else routed._backward)(*args)
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.matmul):
            self.count += args[0].numel() * args[1].shape[1]
        return operator(*args, **kwargs or {})


def test_more_experts_add_only_the_products_of_the_router():
    x, counts = draw(50).requires_grad_(), []
    for experts in (2, 64):
        with Products() as products:
            mixture(experts=experts, bias=False)(x).sum().backward()
        counts.append(products.count)
    assert counts == [3 * x.numel() * (experts + 2 * DIM + DIM) for experts in (2, 64)]


@pytest.mark.parametrize("norm_first", [True, False])
def test_the_balancing_loss_follows_its_formula_on_real_tokens(norm_first):
    layer, x, key_mask, seen = mixture(), draw(20).requires_grad_(), torch.rand(2, 20) < 0.7, []
    block = fv.nn.EncoderBlock(DIM, 4, attention=layer, norm_first=norm_first, dtype=x.dtype)
    layer.router.register_forward_hook(lambda router, inputs, scores: seen.append(scores[key_mask]))
    block(x, key_mask)
    shares = seen[0].topk(2).indices.flatten().bincount(minlength=5).double() / (2 * key_mask.sum())
    expected = 5 * shares @ seen[0].softmax(1).mean(0)
    found = fv.nn.balancing_loss(block, x.where(key_mask[..., None], torch.nan), key_mask)
    assert_close(*(with_gradients(loss, x, layer.router) for loss in (found, expected)))
    assert fv.nn.balancing_loss(block, x, torch.zeros_like(key_mask)) == 0


def test_the_balancing_loss_evens_the_load():
    layer, x = mixture(experts=4, top_k=1), draw(200) + 2
    optimizer = torch.optim.Adam(layer.router.parameters(), 0.02)
    assert layer.router(x).argmax(2).flatten().bincount(minlength=4).min() < 20
    for _ in range(150):
        optimizer.zero_grad()
        fv.nn.balancing_loss(layer, x).backward()
        optimizer.step()
    assert layer.router(x).argmax(2).flatten().bincount(minlength=4).min() > 70


class Model(nn.Module):
    def __init__(self, experts=5):
        super().__init__()
        layer = mixture(experts=experts, dtype=torch.float32, method=fv.Window(5, 0), positions=fv.nn.Rotary(4))
        self.block = fv.nn.EncoderBlock(DIM, 4, attention=layer, checkpoint=True)

    def forward(self, x, key_mask=None):
        return fv.nn.balancing_loss(self.block, x, key_mask) + self.block(x, key_mask).square().mean()


def test_it_compiles_whole_under_checkpointing(device):
    torch.compiler.reset()
    plain = copy.deepcopy(model := Model().to(device))
    compiled, plain.block.checkpoint = torch.compile(model, fullgraph=True, backend="aot_eager"), False
    for stance in ("default", "fail_on_recompile"):
        x, key_mask = draw(33).to(device, torch.float32), torch.rand(2, 33, device=device) < 0.8
        with torch.compiler.set_stance(stance):
            assert_close(*(with_gradients(run(x.requires_grad_(), key_mask), x, run) for run in (compiled, plain)))


def test_ddp_gets_a_gradient_for_unchosen_experts():
    plain, x = copy.deepcopy(model := Model(experts=40)), draw(3).float()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for run in [nn.parallel.DistributedDataParallel(model), plain] * 2:
            run(x).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*([weight.grad for weight in one.parameters()] for one in (model, plain)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_stays_finite(dtype, device):
    model, x = Model().to(device), draw(100).to(device, torch.float32).requires_grad_()
    with torch.autocast(device, dtype):
        loss = model(x, torch.rand(2, 100, device=device) < 0.8)
        assert model.block.self_attn(x).dtype == dtype
    assert all(part.isfinite().all() and part.dtype == torch.float32 for part in with_gradients(loss, x, model))


def test_a_state_dict_keeps_its_released_form():
    layer, other, x = mixture(), mixture(), draw(9)
    assert {name: x.shape for name, x in layer.state_dict().items()} == {
        **{"q_weight": (5, 16, 8), "q_bias": (5, 8), "o_weight": (5, 8, 16), "o_bias": (16,), "router.weight": (5, 16)},
        **{"k_proj.weight": (8, 16), "k_proj.bias": (8,), "v_proj.weight": (8, 16), "v_proj.bias": (8,)},
    }
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mixture(experts=0), "experts must be at least 1"),
        (lambda: mixture(experts=2**30), "weights in a tensor"),
        (lambda: mixture(experts=1), "at most the 1 experts"),
        (lambda: mixture(top_k=3), "must divide the 4 heads"),
        (lambda: mixture(kv_heads=4), "the 2 heads of an expert"),
        (lambda: mixture()(draw(3)[0]), r"x must be \(batch, length, 16\)"),
        (lambda: fv.nn.balancing_loss(fv.nn.EncoderBlock(DIM, 4), draw(3)), "takes a MixtureOfHeads"),
        (lambda: fv.nn.balancing_loss(mixture(), draw(3), torch.ones(2, 4)), "key_mask must be"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
