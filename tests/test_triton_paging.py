"""The Triton kernels that decode from pages: their results in Triton's interpreter, and what they compile to."""

import mmap
import re
from unittest import mock

import pytest
import torch
from checks import assert_as_accurate
from oracle import dense_attention, visible
from paging_oracle import Decoding, drawn, formula
from torch.nn.functional import pad
from triton_processes import SHARED_MEMORY, Driver, compilations, compiled, disassemble, interpreted

import foveate as fv
from foveate import kernels
from foveate.cache.pool import MEMORY, Pool, Writes
from foveate.kernels.paging import PAGE, Pages, Visits

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPES = [
    Decoding((700,), 1, 1, sinks=True),
    Decoding((130,), 7, 1, 11, 80, 24, "scattered", "random", 7, dtype=torch.bfloat16, softcap=1.5),
    Decoding((70,), 3, 1, 16, 256, 130, sight="random", dtype=torch.float16),
    Decoding((70,), 2, 1, 9, 130, 256, sight="random", storage=torch.int8),
    Decoding((200,), 4, 2, 1, 128, 128, "by head", "window", 2, dtype=torch.bfloat16, storage=torch.int8),
    Decoding((100,), 1, 1, 2, 7, 1, dtype=torch.float16, storage=torch.int8, softcap=1.5),
    Decoding((0, 70), 1, 1, sight="none", sinks=True),
    Decoding((400, 70), 4, 2, 2, layout="scattered", sight="window", softcap=1.5, bias="table"),
    Decoding((200,), 4, 1, 2, 130, 130, storage=torch.int8, sinks=True, bias="slopes"),
]


def decode(q, *others):
    return kernels.pager_for(q.device).decode(q, *others)


def check(case, device="cpu"):
    q, *others = case.inputs(device)
    found = decode(q, *others)
    assert [x.dtype for x in found] == [q.dtype, torch.float32]
    # int8 beside half precision is multiplied in bfloat16.
    dtype = torch.bfloat16 if case.storage == torch.int8 and q.dtype != torch.float32 else q.dtype
    for name, *versions in zip(("out", "lse"), found, formula(q, *others, dtype), formula(q, *others)):
        assert_as_accurate(*versions, name)


def shortened(case):
    """In the interpreter, each query takes a program to merge."""
    return case._replace(lengths=case.lengths[:2], q_len=min(case.q_len, 2))


@pytest.mark.parametrize("case", SHAPES + [shortened(drawn(seed, 600)) for seed in range(14)])
@interpreted
def test_against_the_formula(case):
    check(case)


@needs_gpu
@pytest.mark.parametrize("case", SHAPES + [drawn(seed, 40000, (24, 64, 128, 256)) for seed in range(40)])
def test_on_a_gpu(case):
    check(case, "cuda")
    inputs = case.inputs("cuda")
    assert all(map(torch.equal, decode(*inputs), decode(*inputs)))


@pytest.mark.parametrize("programs", [1, 40])
@interpreted
def test_one_long_list_or_many_splits_and_no_read_of_a_page_that_is_not_seen(programs):
    q, pool, visits, scoring = Decoding((600,), 1, 1, sight="random", sinks=True).inputs()
    # Far outside the pool, where a read would end the process.
    pages, words = torch.full((1, 1, 300), 2**31 - 1, dtype=torch.int32), visits.words.new_zeros(1, 1, 1, 300)
    pages[..., 20::29], words[..., 20::29] = visits.pages, visits.words
    with mock.patch("foveate.kernels.triton.paging.PROGRAMS", programs):
        found = decode(q, pool, Visits(pages, words, {}), scoring)
    for versions in zip(found, *(formula(q, pool, visits, scoring, dtype) for dtype in (q.dtype, torch.float64))):
        assert_as_accurate(*versions)


@interpreted
def test_padding_at_the_front_is_spread_over_the_splits():
    from foveate.kernels.triton import paging

    q, pool, visits, scoring = Decoding((8 * PAGE,), 1, 1).inputs()
    with mock.patch.object(paging, "launch", wraps=paging.launch) as launch:
        decode(q, pool, Visits(pad(visits.pages, (24, 0)), pad(visits.words, (24, 0)), {}), scoring)
    lse = launch.call_args.args[2][1].pointer[..., -4]
    assert lse.numel() == 8 and lse.isfinite().all()


@interpreted
def test_offsets_beyond_32_bits():
    def untouched(dtype, *shape):
        # Only the pages that are touched take memory.
        return torch.frombuffer(mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize), dtype=dtype).view(shape)

    q, pool, visits, scoring = Decoding((100,), 3, 3, storage=torch.int8).inputs()
    first = 2**20
    large = Pages(*(untouched(x.dtype, 3, first + x.shape[1], *x.shape[2:]) for x in pool))
    for target, source in zip(large, pool):
        target[:, first:] = source
    found = decode(q, large, visits._replace(pages=visits.pages + first), scoring)
    assert all(map(torch.equal, found, decode(q, pool, visits, scoring)))


@pytest.mark.parametrize(("dtype", "radius"), [(None, 0), ("int8", 0), (None, 150)])
@interpreted
def test_through_the_cache(dtype, radius):
    from foveate.kernels.triton import paging

    pattern, sizes = fv.Causal() & (fv.Sinks(4) | fv.Window(69, 0)), [190, 1, 3, 1]
    inputs, key_mask = [torch.randn(2, 195, heads, 16).transpose(1, 2) for heads in (2, 1, 1)], torch.rand(2, 195) < 2
    key_mask[1, :100] = key_mask[1, 192] = False
    mask, specified = visible(pattern, 2, 2, 195, 195, key_mask)
    table, positions = torch.randn(2, 2 * radius + 1), key_mask.cumsum(1)
    added = table[:, (positions[:, None] - positions[..., None]).clamp(-radius, radius) + radius].transpose(0, 1)
    exact = dense_attention(*(x.double() for x in inputs), mask, bias=added)[0].float()
    cache, found = fv.PagedCache(pattern, dtype=dtype), []
    sequences = [cache.add(), cache.add()]
    with (
        mock.patch.object(paging, "decode", wraps=paging.decode) as calls,
        # As on a GPU, where a single token takes the kernel too.
        mock.patch("foveate.cache.single.attend", return_value=None),
    ):
        for real, *part in zip(key_mask.split(sizes, 1), *(x.split(sizes, 2) for x in inputs)):
            cache.extend(sequences, real)
            found.append(cache.attend(*part, bias=fv.RelativeBias(table) if radius else None))
    assert calls.call_count == 3
    found, exact = (x.transpose(1, 2)[:, 190:][specified[:, 190:]] for x in (torch.cat(found, 2), exact))
    if dtype is None:
        torch.testing.assert_close(found, exact)
    else:
        assert (found - exact).norm() < 0.025 * exact.norm()


@pytest.mark.parametrize(
    ("dtype", "size", "kept"), [(torch.bfloat16, 16, None), (torch.float32, 7, [0, 2, 4, 6]), (torch.float16, 24, [5])]
)
@interpreted
def test_one_launch_stores_the_bits_that_the_pool_would(dtype, size, kept):
    from foveate.kernels.triton.storing import store

    # The first sequence crosses into a new page, the second is new, and the third stays in its page.
    k, v = (torch.randn(3, 3, 2, features).transpose(1, 2) for features in (size, 5))
    k, v = (k * torch.randn(size).mul(2).exp()).to(dtype), v.to(dtype)
    k[0, 0, 0, 1], k[1, 0], v[0, 1, 2], v[2, 0, 0, 3] = torch.inf, 0, 0, torch.nan
    slots = torch.tensor([127, 0, 1, 128, 129, 130, 200, 201, 202])
    opens, tokens = torch.tensor([0, 1, 1, 1, 1, 1, 0, 0, 0]), None if kept is None else torch.tensor(kept)
    writes = Writes(tokens, *(x if kept is None else x[kept] for x in (slots, opens)), torch.tensor([1, -1, 3]))
    pool = Pool(4, k, v, torch.int8)
    for x in pool.pages:
        x.copy_(torch.rand(x.shape) * 2 + 0.1)
    found = Pages(*(x.clone() for x in pool.pages))
    store(k, v, found, writes, MEMORY)
    pool.write(k, v, writes)
    is_finite = pool.pages.token_scales.isfinite().split(1, 3)
    for ours, theirs, counts in zip(found, pool.pages, [*is_finite, torch.tensor(True), torch.tensor(True)]):
        torch.testing.assert_close(ours * counts, theirs * counts, rtol=0, atol=0, equal_nan=True)


def kernel_for(case):
    with compilations() as found:
        decode(*case.inputs())
    assert [kernel.name for kernel in found] == ["attend", "merge"]
    assert all(kernel.metadata.shared <= SHARED_MEMORY[Driver.architecture] for kernel in found)
    assert not any(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]) for kernel in found)
    return found[0]


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(("storage", "instructions"), [(torch.bfloat16, 450), (torch.int8, 750)])
@compiled
def test_the_inner_loop_waits_for_no_load_and_stays_short(architecture, storage, instructions):
    Driver.architecture = architecture
    spilled, loop = disassemble(kernel_for(Decoding((9,), 4, 1, 1, 128, 128, dtype=torch.bfloat16, storage=storage)))
    assert spilled <= 8  # which Triton 3.6 takes, outside the loop
    assert "HMMA" in loop and re.search(r"LDGSTS\S*\.128", loop)
    assert not re.search(r"LDG\.|LDL|STL|I2F|LDS\.U8", loop)
    assert loop.count(";") <= instructions


@pytest.mark.parametrize(
    ("architecture", "storage", "bias", "instructions"),
    [
        (80, None, "slopes", 520),
        (90, None, "table", 560),
        (80, torch.int8, "table", 850),
        (90, torch.int8, "slopes", 820),
    ],
)
@compiled
def test_a_bias_leaves_the_pages_loading_ahead(architecture, storage, bias, instructions):
    Driver.architecture, case = architecture, Decoding((9,), 4, 1, 1, 128, 128, dtype=torch.bfloat16)
    spilled, loop = disassemble(kernel_for(case._replace(storage=storage, bias=bias)))
    assert spilled <= 8 and re.search(r"LDGSTS\S*\.128", loop) and not re.search("LDL|STL", loop)
    # A thread fetches an entry of a table for each of its scores, and waits for nothing else.
    assert loop.count("LDG.") == 8 * (bias == "table")
    assert loop.count(";") <= instructions


@pytest.mark.parametrize(
    ("architecture", "dtype", "storage", "size", "bias"),
    [
        (80, torch.bfloat16, None, 128, None),
        (80, torch.float16, torch.int8, 256, None),
        (90, torch.bfloat16, torch.int8, 31, None),
        (80, torch.float32, None, 256, None),
        (80, torch.bfloat16, None, 128, "table"),
        (90, torch.float16, torch.int8, 256, "slopes"),
    ],
)
@compiled
def test_16_tokens_compile_with_all_options(architecture, dtype, storage, size, bias):
    Driver.architecture = architecture
    case = Decoding((20,), 8, 1, 16, size, size, dtype=dtype, storage=storage, softcap=9.0, sinks=True, bias=bias)
    kernel = kernel_for(case)
    assert disassemble(kernel)[0] <= 256
    assert ("mma" in kernel.asm["ptx"]) == (dtype != torch.float32)


@compiled
def test_new_lengths_compile_nothing_and_grids_follow_from_shapes_alone():
    from foveate.kernels.triton import paging

    def programs(batch, q_len, count, word_heads):
        """Tensors on the meta device have no contents to read."""
        q, pool, _, scoring = Decoding((1,), 32, 8, 1, 128, 128, dtype=torch.bfloat16).inputs()
        pages = torch.empty(batch, 1, count, dtype=torch.int32, device="meta")
        words = torch.empty(batch, word_heads, q_len, count, dtype=torch.int64, device="meta")
        with mock.patch.object(paging, "launch", wraps=paging.launch) as launch:
            decode(q.expand(batch, -1, q_len, -1), pool, Visits(pages, words, {}), scoring)
        return launch.call_args_list[0].args[1]

    with compilations() as found:
        assert [programs(*x) for x in [(1, 1, 1, 1), (1, 1, 2048, 1), (32, 1, 128, 8), (3, 4, 17, 32)]] == [
            8,
            792,
            768,
            96,
        ]
    assert len(found) == 2


@pytest.mark.parametrize("architecture", [80, 90])
@compiled
def test_the_store_compiles_with_exact_division(architecture):
    from foveate.kernels.triton.storing import store

    Driver.architecture, k, index = architecture, torch.ones(1, 1, 1, 128).bfloat16(), torch.zeros(1, dtype=torch.int64)
    with compilations() as found:
        store(
            k, k, Pool(1, k, k, torch.int8).pages, (None if architecture == 80 else index, index, index, index), MEMORY
        )
    assert "div.rn.f32" in found[0].asm["ptx"]


@pytest.mark.parametrize("shift", [0, 8])
@compiled
def test_the_ptx_converts_every_byte(shift):
    """The interpreter runs no PTX, so its instructions are followed here."""
    from foveate.kernels.triton.int8 import conversion

    def halves(x):
        return torch.as_tensor(x).int().expand(256, 1).contiguous().view(torch.bfloat16).float()

    def lop3(a, b, c, table):
        return sum((a ^ (i >> 2) - 1) & (b ^ (i >> 1 & 1) - 1) & (c ^ (i & 1) - 1) for i in range(8) if table >> i & 1)

    operations = {
        "shr.u32": lambda x, count: (x & 0xFFFFFFFF) >> count,
        "lop3.b32": lop3,
        "mov.b32": lambda x: x,
        "fma.rn.bf16x2": lambda a, b, c: halves(a) * halves(b) + halves(c),
    }
    stored = torch.stack([torch.randperm(256) - 128 for _ in range(4)], 1).to(torch.int8)
    registers = {"$1": stored.view(torch.int32).long()}
    for statement in conversion(shift).split(";")[1:-1]:
        name, target, *sources = statement.replace(",", "").split()
        registers[target] = operations[name](*(registers[x] if x in registers else int(x, 0) for x in sources))
    assert torch.equal(registers["$0"], stored[:, shift // 8 :: 2].float())
