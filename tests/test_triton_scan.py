"""The Triton kernels of the linear scan: their results in Triton's interpreter, and what they compile to."""

import mmap
import random
import re
from unittest import mock

import pytest
import torch
from checks import assert_as_accurate, results
from method_oracle import check_method
from strategies import Case
from triton_processes import SHARED_MEMORY, Driver, compilations, compiled, disassemble, interpreted

import foveate as fv
from foveate.kernels.scanning import Scan

NAMES = "out", "mass", "last", "d_q", "d_k", "d_v", "d_first"
FEATURES = {
    "elu": lambda x: torch.where(x > 0, x + 1, x.clamp(max=0).exp()),
    "relu": torch.relu,
    "identity": torch.clone,
}


def quadratic(q, k, v, first, scan, rounding=torch.clone):
    """The scan as a matrix of weights. `rounding` is applied to each operand of a product."""
    q, k, group, length = FEATURES[scan.features](q), FEATURES[scan.features](k), q.shape[1] // k.shape[1], k.shape[2]
    q = rounding(q if scan.real_queries is None else q * scan.real_queries[:, None, :, None])
    k = rounding(k if scan.real_keys is None else k * scan.real_keys[:, None, :, None])
    v = torch.cat([v, v.new_ones(*v.shape[:3], 1)], 3)

    # decay[i, j] is what is left after `i` keys of that which was there after `j`.
    gates = torch.zeros(1, 1, length) if scan.gates is None else scan.gates
    runs = torch.where(
        torch.ones(length + 1, length + 1).tril(-1).bool(), torch.nn.functional.pad(gates, (1, 0))[..., None], 0
    )
    decay = runs.double().cumsum(2).exp2().tril().to(q.dtype).expand(*k.shape[:2], -1, -1)
    last = decay[..., -1:, :1] * first + rounding(k * decay[..., -1, 1:, None]).mT @ v
    if scan.causal:
        k, v, first, decay = (x.repeat_interleave(group, 1) for x in (k, v, first, decay))
        sums = rounding(q @ k.mT * decay[..., 1:, 1:]) @ v + decay[..., 1:, :1] * (q @ rounding(first))
    else:
        sums = q @ rounding(last).repeat_interleave(group, 1)
    total, mass = rounding(sums[..., :-1]), sums[..., -1:]
    return torch.where(mass == 0, 0, total / torch.where(mass == 0, 1, mass)), mass[..., 0], last


def rounding_to(dtype):
    """Rounds a tensor and its gradient to the bits of `dtype`, within any range."""

    def rounded(x):
        fraction, exponent = torch.frexp(x)
        return torch.ldexp(fraction.to(dtype).to(x.dtype), exponent)

    class Rounding(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: rounded(x))

    return Rounding.apply


def short_segments():
    """A context in which a segment may be as short as 64 tokens."""
    return mock.patch("foveate.kernels.triton.scan.settings.SHORTEST_SEGMENT", 64)


def run(inputs, upstream, scan, device="cpu"):
    from foveate.kernels.triton import scan as backend

    inputs, upstream, options = (
        [x.to(device) if torch.is_tensor(x) else x for x in group] for group in (inputs, upstream, scan)
    )
    scan = Scan(*options)
    found = backend.forward(*inputs, scan)
    return [x.cpu() for x in (*found, *backend.backward(tuple(inputs), found, tuple(upstream), scan))]


def draw_tensors(dtype, heads=1, kv_heads=1, q_len=70, kv_len=None, size=16, value_size=16, batch=1):
    """The inputs of a scan, and the gradients of its results."""
    kv_len, state = q_len if kv_len is None else kv_len, (batch, kv_heads, size, value_size + 1)
    shapes = (heads, q_len, size), (kv_heads, kv_len, size), (kv_heads, kv_len, value_size), (heads, q_len, value_size)
    q, k, v, d_out = (torch.randn(batch, *shape).to(dtype) for shape in shapes)
    # An output's gradient is divided by a mass, and those of masses and states are scaled so as not to hide it.
    d_mass, d_last = torch.randn(batch, heads, q_len) / (size * max(kv_len, 1)), torch.randn(state) / max(kv_len, 1)
    return [q, k, v, torch.rand(state)], [d_out, d_mass, d_last]


def check(inputs, upstream, scan, device="cpu"):
    """Against float64, each result errs no more than the quadratic formula with operands of the inputs' precision."""
    q, k, v, first = inputs
    first = torch.zeros(*k.shape[:2], k.shape[3], v.shape[3] + 1) if first is None else first
    gradients = [torch.zeros(shape) if x is None else x for x, shape in zip(upstream, ((), q.shape[:3], first.shape))]
    exact, plain = (
        results(lambda *x, how=how: quadratic(*x, scan, how), [x.to(dtype) for x in (q, k, v, first)], gradients)
        for dtype, how in [(torch.float64, torch.clone), (torch.float32, rounding_to(q.dtype))]
    )

    def poisoned(x, real):
        return x if real is None else x.masked_fill(~real[:, None, :, None], torch.nan)

    q, d_out = (poisoned(x, scan.real_queries) for x in (q, upstream[0]))
    k, v = (poisoned(x, scan.real_keys) for x in (k, v))
    with short_segments():
        found = run([q, k, v, inputs[3]], [d_out, *upstream[1:]], scan, device)
    assert [x.dtype for x in found] == [x.dtype for x in (v, first, first, q, k, v, first)]
    for name, ours, theirs, truth in zip(NAMES, found, plain, exact, strict=True):
        # The tolerance has an absolute part, so bring each result to unit size, by a power of two.
        unit = 2.0 ** -int(truth.abs().max().frexp().exponent) if truth.numel() else 1
        # Gradients pass through the stored output, and so have its precision.
        dtype = v.dtype if name.startswith("d_") else q.dtype if ours.dtype == torch.float32 else ours.dtype
        assert_as_accurate((ours.double() * unit).to(dtype), (theirs * unit).to(dtype), truth * unit, name)


def draw_gates(draw, batch, kv_heads, length):
    gates = -torch.rand(draw.choice([1, batch]), draw.choice([1, kv_heads]), length) * draw.choice([0.003, 0.05, 1])
    for low in draw.choice([[], [-torch.inf, -1e9, -3.0]]):
        gates[torch.rand(gates.shape) < 0.004] = low
    return gates


@pytest.mark.parametrize("seed", range(16))
@interpreted
def test_drawn_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    Driver.architecture, causal, features = draw.choice([80, 90]), seed % 3 > 0, draw.choice(list(FEATURES))
    batch, kv_heads, group = draw.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 3), (2, 2, 2)])
    q_len, kv_len = (draw.choice([1, 17, 65] if batch * kv_heads * group > 1 else [63, 128, 150]) for _ in "qk")
    kv_len = q_len if causal else kv_len
    dtype, sizes = [torch.float32, torch.bfloat16, torch.float16, torch.float32][seed % 4], [7, 16, 24, 64]
    shape = kv_heads * group, kv_heads, q_len, kv_len, draw.choice(sizes), draw.choice([1, *sizes]), batch
    inputs, upstream = draw_tensors(dtype, *shape)
    if features == "identity":
        inputs[:2] = [x.abs() for x in inputs[:2]]
    inputs[3], upstream[1], upstream[2] = (draw.choice([x, x, None]) for x in (inputs[3], *upstream[1:]))
    real = [draw.choice([None, torch.rand(draw.choice([1, batch]), length) < 0.8]) for length in (q_len, kv_len)]
    gates = draw_gates(draw, batch, kv_heads, kv_len) if draw.random() < 0.6 else None
    check(inputs, upstream, Scan(features, causal, *real, gates))


@pytest.mark.parametrize("causal", [True, False])
@interpreted
def test_gates_through_several_segments(causal):
    gates = torch.stack([-torch.rand(140) / 100, -torch.rand(140) / 20])[None]
    gates[0, 1, [20, 64, 90]] = torch.tensor([-1e9, -torch.inf, -40])
    check(*draw_tensors(torch.float32, 2, 2, 140 if causal else 70, 140), Scan("elu", causal, gates=gates))


@pytest.mark.parametrize(
    ("architecture", "dtype", "size", "value_size", "causal"),
    [
        (90, torch.bfloat16, 128, 96, True),
        (80, torch.bfloat16, 128, 128, True),
        (90, torch.bfloat16, 256, 130, True),
        (90, torch.float16, 80, 70, False),
        (90, torch.float32, 130, 16, True),
    ],
)
@interpreted
def test_every_tiling_and_blocks_of_the_state(architecture, dtype, size, value_size, causal):
    Driver.architecture, real = architecture, torch.rand(2, 40) < 0.8
    tensors = draw_tensors(dtype, q_len=40, size=size, value_size=value_size, batch=2)
    check(*tensors, Scan("elu", causal, real, real, -torch.rand(1, 1, 40) / 30))


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 70), (70, 0), (0, 0)])
@pytest.mark.parametrize("is_gated", [False, True])
@interpreted
def test_no_queries_or_no_keys(q_len, kv_len, is_gated):
    gates = -torch.rand(1, 1, kv_len) / 30 if is_gated else None
    check(*draw_tensors(torch.float32, 2, 1, q_len, kv_len), Scan("elu", False, gates=gates))


@interpreted
def test_signed_features_beside_half_precision_values_are_not_rounded():
    (q, k, v, _), (d_out, *_) = draw_tensors(torch.bfloat16, size=15, q_len=40)
    q, k = ((x[..., None] * x[..., None, :]).flatten(3) for x in (q.float(), k.float()))
    check([q, k, v, None], [d_out, None, None], Scan("identity", True))


@interpreted
def test_a_mass_of_zero_passes_on_only_its_own_gradient():
    inputs, upstream = draw_tensors(torch.float32)
    inputs[0][:, :, ::2], inputs[0][:, :, 1::2], inputs[1] = 0, inputs[0][:, :, 1::2].abs(), inputs[1].abs()
    check(inputs, upstream, Scan("identity", True))


@pytest.mark.parametrize("causal", [True, False])
@interpreted
def test_float16_after_65536_tokens(causal):
    """The state is beyond the range of float16, and `d_out / mass` is below it."""
    (_, k, v, _), _ = draw_tensors(torch.float32, q_len=65536, size=32)
    state = FEATURES["elu"](k).mT @ torch.cat([v + 1, torch.ones(1, 1, 65536, 1)], 3)
    assert state.min() > torch.finfo(torch.float16).max
    (q, k, v, _), (d_out, *_) = draw_tensors(torch.float16, size=32)
    check([q, k, v, state], [d_out * 1024, None, None], Scan("elu", causal))


@pytest.mark.parametrize(
    ("dtype", "size", "value_size", "causal", "past"),
    [
        (torch.bfloat16, 16, 16, True, 65536),
        (torch.bfloat16, 16, 16, False, 65536),
        (torch.bfloat16, 16, 16, True, 0),
        (torch.bfloat16, 128, 16, True, 65536),
        (torch.bfloat16, 16, 130, False, 65536),
        (torch.float16, 16, 16, True, 65536),
        (torch.float16, 80, 16, True, 65536),
    ],
)
@interpreted
def test_a_common_offset_of_the_values_cancels_in_the_gradients(dtype, size, value_size, causal, past):
    """A query's gradient is then a difference of sums that outgrow it. The first state stands for `past` tokens."""
    state = FEATURES["elu"](torch.randn(1, 1, past, size) / 2).mT @ torch.nn.functional.pad(
        torch.randn(1, 1, past, value_size) / 2 + 3, (0, 1), value=1
    )
    (q, k, v, _), (d_out, *_) = draw_tensors(dtype, q_len=100, size=size, value_size=value_size)
    inputs, scan = [q / 2, k / 2, v / 2 + 3, state], Scan("elu", causal)
    d_out *= 4096  # as a loss scaler would, or float16's gradients underflow
    exact = results(lambda *x: quadratic(*x, scan), [x.double() for x in inputs], [d_out])
    for name, ours, truth in zip(NAMES, run(inputs, [d_out, None, None], scan), exact, strict=True):
        assert (ours - truth).norm() < 0.02 * truth.norm(), name


@pytest.mark.parametrize(("dtype", "level"), [(torch.bfloat16, -7), (torch.float16, -7), (torch.float16, -20)])
@interpreted
def test_tiny_features(dtype, level):
    (q, k, v, _), (d_out, *_) = draw_tensors(dtype, q_len=100)
    check([q + level, k + level, v, None], [d_out, None, None], Scan("elu", True))


@interpreted
def test_a_vanishing_mass_gives_an_output_and_no_gradient():
    (q, k, v, _), (d_out, *_) = draw_tensors(torch.float32, q_len=9)
    out, _, _, *gradients = run([q / 9 - 35, k / 9 - 35, v, None], [d_out, None, None], Scan("elu", True))
    torch.testing.assert_close(out[:, :, 0], v[:, :, 0])
    assert not any(x.any() for x in gradients)


@interpreted
def test_an_overflow_reaches_the_gradients():
    """A loss scaler must see it."""
    inputs, upstream = draw_tensors(torch.float16)
    upstream[0][0, 0, 69, 0] = torch.inf
    assert not any(x.isfinite().all() for x in run(inputs, upstream, Scan("elu", True))[3:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@interpreted
def test_later_tokens_change_no_earlier_bit(dtype):
    from foveate.kernels.triton import scan as backend

    tensors, gates = draw_tensors(dtype, q_len=290)[0][:3], -torch.rand(1, 1, 290) / 30
    before = backend.forward(*tensors, None, Scan("elu", True, gates=gates))
    for x in (*tensors, gates):
        x[:, :, 277:] *= 1e3
    after = backend.forward(*tensors, None, Scan("elu", True, gates=gates))
    for one, other in zip(before[:2], after[:2]):
        assert torch.equal(one[:, :, :277], other[:, :, :277])
        assert not torch.equal(one[:, :, 277], other[:, :, 277])


@pytest.mark.parametrize("strides", [(2**30, 8, 32), (8, 2**30, 32), (8, 32, 2**30), (0, 9, 27)])
@interpreted
def test_strides_change_nothing_even_beyond_32_bits(strides):
    # Only the pages that are touched take memory.
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096), dtype=torch.float16)
    x = memory.as_strided((3, 3, 3, 8), (*strides, 1))
    for sequence in x:
        sequence.normal_()
    state, gates = torch.rand(3, 3, 9, 8).mT, -torch.rand(3, 3, 3).mT
    tensors = [x, x, x, state, x, gates, state, gates[0] < -0.2, gates]

    def attend(q, k, v, first, d_out, d_mass, d_last, real, gates):
        return run([q, k, v, first], [d_out, d_mass, d_last], Scan("elu", True, real, real, gates))

    assert all(map(torch.equal, attend(*tensors), attend(*(one.contiguous() for one in tensors))))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("size", "value_size"), [(7, 24), (64, 64), (128, 128), (256, 130)])
@pytest.mark.parametrize("causal", [True, False])
def test_on_a_gpu(dtype, size, value_size, causal):
    tensors, real = draw_tensors(dtype, 4, 2, 700, 700, size, value_size, 2), torch.rand(2, 700) < 0.8
    for scan in (Scan("elu", causal), Scan("elu", causal, real, real, draw_gates(random.Random(size), 2, 2, 700))):
        check(*tensors, scan, "cuda")
        assert all(map(torch.equal, run(*tensors, scan, "cuda"), run(*tensors, scan, "cuda")))


METHODS = {
    "decay": (lambda: fv.Linear("elu", causal=True, decay=[0.9, 0.99]), torch.bfloat16),
    "chunks": (lambda: fv.Linear("relu", causal=True, chunk=20), torch.float16),
    "both ways": (lambda: fv.Linear("elu", causal=False), torch.float16),
    "polynomial": (lambda: fv.Linear(fv.features.Polynomial(), causal=True), torch.bfloat16),
    "performer": (lambda: fv.Performer(8, 24, causal=True), torch.float32),
    "performer both ways": (lambda: fv.Performer(8, 24, causal=False), torch.bfloat16),
    "local": (lambda: fv.LocalLinear(7, causal=True), torch.float16),
}


@pytest.mark.parametrize("name", METHODS)
@interpreted
def test_methods_with_padding_and_documents(name):
    from foveate.kernels.triton import scan as backend

    make, dtype = METHODS[name]
    packing = torch.rand(1, 50) < 0.8, torch.arange(50)[None] // 31
    with (
        mock.patch.object(backend, "backward", wraps=backend.backward) as backward,
        # As on a GPU, where no call is one tile and no document is a call of its own.
        mock.patch("foveate.methods.mapped.is_free_to_read", return_value=False),
        mock.patch("foveate.methods.unpacking.is_free_to_read", return_value=False),
    ):
        check_method(make(), Case(fv.Full(), 1, 2, 1, 50, 50, *packing), dtype)
    assert backward.called


def kernels_for(dtype, size, scan, value_dtype=None, value_size=16):
    inputs, upstream = draw_tensors(value_dtype or dtype, size=size, value_size=value_size)
    with compilations() as found:
        run([inputs[0].to(dtype), inputs[1].to(dtype), *inputs[2:]], upstream, scan)
    is_output_recomputed = max(size, value_size) > 64 and inputs[2].dtype != torch.float32
    assert [kernel.name for kernel in found].count("read") == 3 + is_output_recomputed
    assert all(kernel.metadata.shared <= SHARED_MEMORY[Driver.architecture] for kernel in found)
    assert not any(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]) for kernel in found)
    return [kernel for kernel in found if kernel.name in ("summarize", "read")]


def assert_few_spills(kernel, most):
    """Returns the inner loop, which needs little of what large states push into the stack."""
    spilled, loop = disassemble(kernel)
    assert spilled <= most
    assert loop.count("LDL") <= 32
    return loop


@pytest.mark.parametrize(("architecture", "size"), [(90, 64), (90, 128), (80, 128)])
@compiled
def test_inner_loops(architecture, size):
    Driver.architecture = architecture
    for kernel in kernels_for(torch.bfloat16, size, Scan("elu", True), value_size=size):
        loop = assert_few_spills(kernel, 64 if size == 64 else 448)
        assert re.search(r"LDGSTS\S*\.128", loop)
        if architecture == 90:
            assert not re.search(r"LDG\.", loop)
            assert loop.count("HGMMA") >= 2 * loop.count("WARPGROUP.ARRIVE") > 0
        else:
            assert "HMMA" in loop


@pytest.mark.parametrize(
    ("architecture", "dtype", "value_dtype", "size", "instruction"),
    [(80, torch.float32, torch.float32, 64, None), (90, torch.float32, torch.bfloat16, 100_001, ".tf32")],
)
@compiled
def test_wide_operands_compile_with_all_options(architecture, dtype, value_dtype, size, instruction):
    Driver.architecture, real = architecture, torch.ones(1, 70, dtype=torch.bool)
    for kernel in kernels_for(dtype, size, Scan("identity", True, real, real, torch.zeros(1, 1, 70)), value_dtype, 64):
        assert_few_spills(kernel, 512)
        assert instruction in kernel.asm["ptx"] if instruction else "mma." not in kernel.asm["ptx"]


@compiled
def test_float32_takes_tensor_cores_where_pytorch_allows_tf32():
    torch.set_float32_matmul_precision("high")
    assert all(".tf32" in kernel.asm["ptx"] for kernel in kernels_for(torch.float32, 16, Scan("relu", False)))


@compiled
def test_new_lengths_compile_nothing_and_one_head_fills_a_card():
    from foveate.kernels.triton import scan as backend

    def train(heads, length):
        x = torch.empty(1, heads, length, 64, dtype=torch.bfloat16)
        with mock.patch.object(backend, "launch", wraps=backend.launch) as launch:
            run([x, x, x, torch.zeros(1, heads, 64, 65)], [x, None, None], Scan("elu", True))
        return [call.args[1] for call in launch.call_args_list if call.args[0] is backend.kernels.read]

    with compilations() as found:
        train(1, 1)
        count = len(found)
        for heads, length in [(3, 16), (16, 257), (2, 1000)]:
            train(heads, length)
        assert (train(1, 32768), train(16, 32768)) == ([128, 128, 256], [512, 512, 1024])
    assert len(found) == count
