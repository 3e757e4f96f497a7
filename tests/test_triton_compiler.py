"""What the Triton kernels compile to, through the launcher and with no GPU."""

import math
import random
import re
from unittest import mock

import pytest
import torch
from triton_processes import SHARED_MEMORY, Driver, compilations, compiled, disassemble, make_bias

import foveate as fv

ROUTES = {"ranges": fv.Window(20, 0), "gathered": fv.Window(20, 20, 2), "listed": fv.bigbird(16)}


def train(pattern, q, k, v, **options):
    out = fv.attention(*(x.detach().requires_grad_() for x in (q, k, v)), pattern, **options)
    out.backward(torch.ones_like(out))


def kernels_for(route, dtype, size, value_size=None, **options):
    q, k, v = (
        torch.ones(1, *shape, dtype=dtype) for shape in [(2, 99, size), (1, 99, size), (1, 99, value_size or size)]
    )
    with compilations() as found:
        train(ROUTES[route], q, k, v, **options)
    assert [kernel.name for kernel in found] == ["forward", "query_gradient", "key_value_gradient"]
    assert all(kernel.metadata.shared <= SHARED_MEMORY[Driver.architecture] for kernel in found)
    return found


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("route", "size"),
    [("ranges", 64), ("gathered", 64), ("listed", 64), ("ranges", 128), ("listed", 128), ("gathered", 256)],
)
@compiled
def test_inner_loops(architecture, route, size):
    Driver.architecture = architecture
    for kernel in kernels_for(route, torch.bfloat16, size):
        spilled, loop = disassemble(kernel)
        # Large heads fill the registers, and park a few addresses in the stack.
        assert spilled <= (16 if size == 64 else 256)
        assert size > 64 or "LDL" not in loop
        # Vectors arrive 16 bytes at a time and ahead of their use. The loop waits on no load from global memory.
        assert re.search(r"LDGSTS\S*\.128", loop)
        assert not re.search(r"LDG\.", loop)
        if architecture == 90 and size <= 128:
            # Where the assembler cannot prove an overlap safe, it waits after every instruction of a product.
            assert loop.count("HGMMA") >= 2 * loop.count("WARPGROUP.ARRIVE") > 0
        else:
            assert re.search("HG?MMA", loop)
        if size == 64:
            # A thread takes one exponential for each of its 32 scores and 2 rows, and scores stay in registers.
            assert loop.count("MUFU.EX2") <= 34
            assert not re.search(r"\bSTS", loop)


@pytest.mark.parametrize(
    ("architecture", "route", "dtype", "size", "value_size"),
    [
        (80, "gathered", torch.float16, 80, 24),
        (90, "listed", torch.float16, 7, 200),
        (80, "listed", torch.float32, 128, 128),
        (80, "gathered", torch.float32, 256, 256),
    ],
)
@compiled
def test_all_options_compile_and_fit(architecture, route, dtype, size, value_size):
    Driver.architecture = architecture
    options = {"softcap": 30.0, "sink_logits": torch.zeros(2), "dropout_p": 0.1}
    for kernel in kernels_for(route, dtype, size, value_size, **options):
        assert str(0x297A2D39) in kernel.asm["ptx"]  # the multiplier of dropout's hash
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"])


@pytest.mark.parametrize(
    ("architecture", "route", "size", "kind"),
    [
        (90, "ranges", 128, "slopes"),
        (90, "ranges", 64, "table"),
        (80, "gathered", 32, "table"),
        (80, "listed", 64, "tensor"),
    ],
)
@compiled
def test_inner_loops_with_a_bias(architecture, route, size, kind):
    Driver.architecture = architecture
    for kernel in kernels_for(route, torch.float16, size, bias=make_bias(kind, 2, 99, 99)):
        spilled, loop = disassemble(kernel)
        # Beside two large accumulators, the codes push more of the keys' kernel into the stack.
        assert spilled <= (320 if size == 128 else 256)
        # Codes arrive ahead of their use, like vectors. Only the entries of a bias are loaded on the spot.
        assert re.search(r"LDGSTS\S*\.128", loop)
        assert not re.search(r"LDG\.(?!\S*CONSTANT)", loop)
        assert kind != "slopes" or loop.count("LDG.") <= 1
        assert "I2F" not in loop
        # No tile passes through shared memory: only the word by which warps agree on a visit's reach in a table.
        assert len(re.findall(r"\bSTS", loop)) <= (2 if kind == "table" else 0)
        assert architecture == 80 or loop.count("HGMMA") >= 2 * loop.count("WARPGROUP.ARRIVE") > 0
        assert bool(re.search(r"\bREDG?\.", loop)) == (kernel.name == "query_gradient" and kind != "slopes")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, None])
@compiled
def test_a_bias_compiles_and_fits_with_all_options(dtype):
    """A tensor of each `dtype` on Hopper, or a table beside the tiles that take most of Ampere's shared memory."""
    Driver.architecture, size = (90, 16) if dtype else (80, 128)
    bias = torch.ones(99, dtype=dtype) if dtype else make_bias("table", 2, 99, 99)
    options = {"softcap": 30.0, "sink_logits": torch.zeros(2), "dropout_p": 0.1, "bias": bias}
    for kernel in kernels_for("gathered", torch.bfloat16, size, **options):
        assert f"ld.global.nc.b{8 * (dtype or torch.float32).itemsize}" in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("architecture", "dtype", "size"),
    [(80, torch.float16, 256), (80, torch.float16, 64), (90, torch.float16, 128), (90, torch.float32, 128)],
)
@compiled
def test_one_thread_adds_each_pairs_gradient(architecture, dtype, size):
    """An instruction in PTX runs in every thread that holds its operands, and small tiles are held several times."""
    from foveate.kernels import triton

    Driver.architecture, q, launch, adds = architecture, torch.ones(1, 1, 99, size, dtype=dtype), triton.launch, []

    def launch_queries(kernel, programs, arguments, tiling, *others):
        if kernel.__name__ == "query_gradient":
            launch(kernel, programs, arguments, tiling, *others)
            adds.append(found[0].asm["ptx"].count("@p red.global") * 32 * tiling.warps / (tiling.height * tiling.width))

    torch.set_float32_matmul_precision("high")
    with mock.patch.object(triton, "launch", launch_queries), compilations() as found:
        train(ROUTES["ranges"], q, q, q, bias=make_bias("table", 1, 99, 99))
    assert adds == [1] or (adds == [0] and "tt.atomic_rmw" in found[0].asm["ttgir"])


@compiled
def test_new_tables_and_grids_compile_nothing_and_add_integers_when_deterministic():
    torch.use_deterministic_algorithms(True)
    with compilations() as found:
        for batch, heads, grid, reach in [(1, 1, (1,), 0), (2, 3, (33,), 8), (16, 2, (4, 4), 1), (1, 16, (2, 3, 5), 2)]:
            q = torch.ones(batch, heads, math.prod(grid), 16, dtype=torch.float16)
            table = torch.ones(heads, *[2 * reach + 1] * len(grid), requires_grad=True)
            train(fv.Window(5, 5), q, q, q, bias=fv.RelativeBias(table, grid))
    assert [kernel.name for kernel in found] == ["forward", "query_gradient", "query_gradient", "key_value_gradient"]
    assert set(re.findall(r"\b(?:atom|red)\.\S*add\.(\w+)", found[2].asm["ptx"])) == {"u64"}


@compiled
def test_head_sizes_that_are_multiples_of_8_load_16_bytes_at_a_time():
    for kernel in kernels_for("ranges", torch.float16, 24):
        assert re.search(r"LDGSTS\S*\.128", disassemble(kernel)[1])


@compiled
def test_float32_takes_tensor_cores_only_where_pytorch_allows_tf32():
    assert not any("mma" in kernel.asm["ptx"] for kernel in kernels_for("ranges", torch.float32, 16))
    torch.set_float32_matmul_precision("high")
    assert all(".tf32" in kernel.asm["ptx"] for kernel in kernels_for("ranges", torch.float32, 16))


@compiled
def test_new_lengths_windows_and_packings_compile_nothing():
    draw = random.Random(0)
    with compilations() as found:
        for _ in range(200):
            batch, heads, length = draw.choice([1, 2, 16]), draw.choice([1, 3, 16]), draw.choice([1, 16, 17, 64, 99])
            k = torch.ones(batch * heads * length * 24 + 1, dtype=torch.float16)[
                draw.choice([slice(1, None), slice(-1)])
            ]
            k = draw.choice([k.view(batch, heads, length, 24), k.view(batch, length, heads, 24).transpose(1, 2)])
            pattern = draw.choice([fv.Window(draw.randrange(40), 1), fv.Causal() & (fv.Sinks(4) | fv.Chunks(16))])
            documents = draw.choice([None, (torch.rand(batch, length) < 0.2).cumsum(1)])
            train(pattern, k[:, :, draw.randrange(length) :], k, k, documents=documents, scale=draw.choice([1, 0.1]))
    names = ["forward", "key_value_gradient", "number", "place", "query_gradient"]
    assert sorted(kernel.name for kernel in found) == names


@compiled
def test_a_kernel_assumes_nothing_from_its_first_arguments():
    """Sizes of 1, multiples of 16 and aligned plans must not be built in, since later calls run the same kernel."""
    q = torch.ones(1, 1, 16, 64, dtype=torch.bfloat16)
    other = torch.ones(3, 5, 77, 64, dtype=torch.bfloat16)
    with compilations() as first:
        train(fv.Window(1, 1), q, q, q)
    with compilations() as second:
        train(fv.Window(5, 0) | fv.Sinks(2), other, other, other)
    assert [kernel.hash for kernel in first] == [kernel.hash for kernel in second] != []
