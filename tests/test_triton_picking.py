"""The Triton kernels that pick keys and attend to them: their results in the interpreter, and what they compile to."""

import math
import re
from unittest import mock

import pytest
import torch
from checks import assert_as_accurate
from triton_processes import SHARED_MEMORY, Driver, compilations, compiled, disassemble, interpreted

import foveate as fv
from foveate import kernels
from foveate.kernels import Scoring
from foveate.kernels.cpu import picking as cpu_picking
from foveate.kernels.picking import LEVELS, NEAR, STRIPE, STRIPE_LEVEL, Keys, Tiles
from foveate.methods.adaptive.rows import Rows
from foveate.methods.adaptive.sampling import tiles_of
from foveate.planning import TILE, PickedPass, Plan, Shape

# What marking a score's last bits and summing in float32 may change of it, at the size of these tests' scores.
ROUNDING = 2e-4


def masked_attention(q, k, v, visible):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT).masked_fill(~visible, -torch.inf)
    return scores.softmax(3).nan_to_num() @ v, scores.logsumexp(3)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 16), (torch.float16, 128)])
@interpreted
def test_a_picked_pass(dtype, size):
    (q, k, v), most = (torch.randn(2, *shape, size).to(dtype) / 2 for shape in [(2, 70), (1, 150), (1, 150)]), 100
    columns = torch.rand(2, 2, 2, 150).argsort(3)[..., :most]
    bounds = torch.randint(most + 1, (2, 2, 2, 70)).sort(2).values
    bounds[0, 1, :, TILE:] = 0
    places, tile = torch.arange(most), torch.arange(70) // TILE
    taken = (places >= bounds[:, :, 0, :, None]) & (places < bounds[:, :, 1, :, None])
    visible = torch.zeros(2, 2, 70, 150, dtype=torch.bool).scatter_(3, columns[:, :, tile], taken)
    bounds += most * torch.arange(8).view(2, 2, 1, 2)[..., tile]
    one = PickedPass(columns.flatten().int(), bounds.int(), torch.full((2, 2, 2), most, dtype=torch.int32))
    backend, plan = kernels.backend_for(q.device), Plan(Shape(2, 2, 70, 150), [one], [])
    exact, plain = masked_attention(q.double(), k.double(), v.double(), visible), masked_attention(q, k, v, visible)
    for results in zip(backend.forward(q, k, v, plan, Scoring(1.0)), plain, exact):
        assert_as_accurate(*results)
    assert visible.sum() <= backend.computed_pairs(q, v, plan, Scoring(1.0)) <= 7 * TILE * 128


def check_variances(dtype, size, device):
    k = (torch.randn(2, 150, 2, size).transpose(1, 2) + 9).to(dtype)
    centres, spread = k.float().mean(2, keepdim=True), torch.randn(2, 4, 5, size)
    x = (k.double() - centres).repeat_interleave(2, 1)
    inputs = (y.to(device) for y in (k, centres, spread.mT @ spread))
    found, exact = kernels.picker_for(torch.device(device)).variances(*inputs), (x @ spread.mT.double()).square().sum(3)
    # On a card, half precision takes TF32.
    assert (found.cpu() - exact).norm() < (1e-5 if device == "cpu" or dtype == torch.float32 else 2e-3) * exact.norm()


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 40), (torch.float16, 130), (torch.float32, 7)])
@interpreted
def test_variances(dtype, size):
    check_variances(dtype, size, "cpu")


def draw_span(dtype, q_len, kv_len, causal, batch=1, heads=2, size=16, is_packed=False):
    """The last queries of some sequences. Packed ones have padding, forced keys, and a second document."""
    q, k = torch.randn(batch, heads, q_len, size), torch.randn(batch, kv_len + 5, 1 + heads // 4, size).transpose(1, 2)
    seat = torch.arange(kv_len - q_len, kv_len, dtype=torch.int32)[None]
    start, stop = torch.zeros_like(seat), seat + 1 if causal else torch.full_like(seat, kv_len)
    real = forced = None
    if is_packed:
        edge = torch.tensor([[kv_len - q_len + 20], [kv_len // 2]], dtype=torch.int32)[:batch]
        start, stop = edge * (seat >= edge), stop.where(seat >= edge, stop.minimum(edge))
        real, forced = torch.ones(batch, kv_len, dtype=torch.bool), torch.zeros(batch, kv_len, dtype=torch.bool)
        real[:, 130:200:3], real[-1, -70:], forced[0, 270:280] = False, False, True
        stop = stop.where(real[:, -q_len:], start)
    rows = Rows(start, stop, seat.expand_as(start), stop - start, is_short=torch.zeros_like(start, dtype=torch.bool))
    tiles = tiles_of(q.to(dtype), rows, 2 / size**0.5, 128)
    tiles = tiles._replace(centroids=tiles.centroids * 8)
    priors, stakes = torch.randn(batch, heads, kv_len + 5) * 2, torch.rand(k.shape[:3])
    return tiles, Keys(k.to(dtype), priors, stakes, real, forced).part(slice(kv_len))


def formula(tiles, keys, softcap):
    """In float64: each level before it is rounded down, and the probes' weights and errors."""
    group, slots = tiles.rows.shape[1] // keys.k.shape[1], torch.arange(keys.k.shape[2])
    k, stakes = (x.double().repeat_interleave(group, 1) for x in (keys.k, keys.stakes))

    def within(edges, margin=0):
        inside = (slots >= edges[..., :1] - margin) & (slots < edges[..., 1:] + margin)
        return (inside if keys.real is None else inside & keys.real[:, None])[:, None]

    def weights(row):
        scores = tiles.rows[:, :, row].double() @ k.mT
        scores = scores if softcap is None else (scores / softcap).tanh() * softcap
        return scores.where(within(tiles.ranges[:, row]), -torch.inf).softmax(3).nan_to_num()

    seen, own = within(tiles.hulls), within(tiles.owns)
    own = own if keys.forced is None else own | keys.forced[:, None, None]
    near = within(tiles.owns, NEAR) | (slots == tiles.hulls[:, None, :, :1])
    scored = seen & ~own & ~near
    guesses = (tiles.centroids.double() @ k.mT + keys.priors[:, :, None]).where(scored, -torch.inf)
    levels = guesses.log_softmax(3) / -math.log(2)
    weight, slot = (weights(1) * scored).max(3, keepdim=True)
    is_striped = (slots - slot - tiles.scout_shifts[:, None]).abs() <= STRIPE
    levels = levels.where(~is_striped, levels.minimum(STRIPE_LEVEL - weight.log2())).clamp(2.5, LEVELS - 0.5)
    levels = levels.where(~near, 1.5).where(~own, 0.5).where(seen, LEVELS + 0.5)
    return levels, weights(0), weights(0).square() * stakes[:, :, None]


def by_level(levels, terms):
    return terms.new_zeros(*levels.shape[:3], LEVELS + 1).scatter_add_(3, levels, terms)[..., :-1]


def short_segments(length=128):
    return mock.patch("foveate.kernels.triton.picking.settings.SEGMENT", length)


def with_period(period):
    return mock.patch("foveate.kernels.triton.picking.period_for", return_value=period)


def levels_of(grades):
    levels, totals, span, tiling = grades.levels
    is_set = totals.sum(4).diff(dim=3, prepend=totals.new_zeros(*totals.shape[:3], 1)) > 0
    is_set = is_set.repeat_interleave(tiling.segment, 3)
    return levels[..., : span.kv_len].where(is_set[..., : span.kv_len], LEVELS).long()


def lists_of(picks, counts):
    return [
        picks.columns[start : start + count].tolist() for start, count in zip(picks.starts.flatten(), counts.flatten())
    ]


def moved(fields, device):
    return fields._make(x.to(device) if isinstance(x, torch.Tensor) else x for x in fields)


def check(tiles, keys, softcap, device="cpu"):
    picker = kernels.picker_for(torch.device(device))
    graded = picker.grade(moved(tiles, device), moved(keys, device), softcap)
    grades = moved(graded, "cpu")
    levels, (exact, weights, errors) = levels_of(grades).cpu(), formula(tiles, keys, softcap)
    assert ((exact - ROUNDING < levels + 1) & (levels <= exact + ROUNDING)).all()
    assert torch.equal(grades.counts, by_level(levels, torch.ones_like(levels)).int())
    torch.testing.assert_close(grades.masses.double(), by_level(levels, weights), rtol=ROUNDING, atol=1e-12)
    torch.testing.assert_close(grades.errors.double(), by_level(levels, errors), rtol=2 * ROUNDING, atol=1e-12)

    # The CPU's picker, on the same levels. Some tiles take no key, and some take all.
    blocks = [cpu_picking.Block((n, slice(None), slice(None)), 0, x.byte()) for n, x in enumerate(levels)]
    counts = (grades.counts.sum(3) * (torch.rand(levels.shape[:3]) * 1.3 - 0.1).clamp(0, 1)).int()
    stride = 1 if softcap else 3
    options = stride, -(-levels.shape[3] // stride)
    ours = moved(picker.pick(moved(tiles, device), graded, counts.to(device), *options), "cpu")
    theirs = cpu_picking.pick(tiles, grades._replace(levels=blocks), counts, *options)
    assert lists_of(ours, counts) == lists_of(theirs, counts)
    assert torch.equal(ours.earlier, theirs.earlier)
    assert torch.equal(ours.dropped, theirs.dropped)


@pytest.mark.parametrize(
    ("dtype", "size", "q_len", "kv_len", "causal", "batch", "heads", "is_packed", "softcap"),
    [
        (torch.bfloat16, 128, 130, 530, True, 1, 4, False, None),
        (torch.float16, 24, 200, 470, True, 2, 1, True, 3.0),
        (torch.float16, 130, 70, 400, False, 1, 1, False, 3.0),
        (torch.float32, 7, 150, 400, False, 2, 1, True, None),
        (torch.float32, 130, 17 * TILE, 17 * TILE, True, 1, 1, False, None),
        (torch.float16, 16, 1, 1, True, 1, 1, False, None),
    ],
)
@interpreted
def test_grades_and_picks(dtype, size, q_len, kv_len, causal, batch, heads, is_packed, softcap):
    tiles, keys = draw_span(dtype, q_len, kv_len, causal, batch, heads, size, is_packed)
    if kv_len > 1000:
        # More tiles than a program takes, against few keys.
        ranges, hulls, owns = (x // 28 for x in (tiles.ranges, tiles.hulls, tiles.owns))
        keys, tiles = keys.part(slice(40)), tiles._replace(ranges=ranges, hulls=hulls, owns=owns)
    with short_segments(), with_period(1):
        check(tiles, keys, softcap)


@interpreted
def test_a_whole_segment_of_one_level_is_counted():
    tiles, keys = draw_span(torch.float16, 1, 2100, True, heads=1)
    tiles = tiles._replace(owns=tiles.hulls)
    assert (
        kernels.picker_for(torch.device("cpu")).grade(tiles, keys, None).counts.flatten().tolist() == [2100] + [0] * 23
    )


@interpreted
def test_over_all_turns_a_thinned_probe_counts_each_key_once():
    """Four equal tiles take the four turns. Weights are compared with that of a key which no turn thins."""
    tiles, keys = draw_span(torch.float16, 1, 440, True, heads=1)
    tiles = Tiles(*(x.repeat_interleave(4, max(0, x.dim() - 2)) for x in tiles))
    # The only key of level 0 is the heaviest.
    keys.k[0, 0, -1] = tiles.rows[0, 0, 0, 0] * 9 / tiles.rows[0, 0, 0, 0].square().sum()
    with short_segments(256), with_period(4):
        grades = kernels.picker_for(torch.device("cpu")).grade(tiles, keys, None)
    levels, (_, weights, errors) = levels_of(grades), formula(tiles, keys, None)
    assert weights[0, 0, 0].argmax() == 439
    assert not torch.equal(grades.masses[0, 0, 0], grades.masses[0, 0, 1])
    for found, exact in [(grades.masses, by_level(levels, weights)), (grades.errors, by_level(levels, errors))]:
        found, exact = ((x.double() / x[..., :1]).mean(2) for x in (found, exact))
        torch.testing.assert_close(found, exact, rtol=2 * ROUNDING, atol=1e-12)


@pytest.mark.parametrize(("causal", "is_packed"), [(True, True), (False, False)])
@interpreted
def test_adaptive_agrees_with_the_cpu(causal, is_packed):
    q, k, v = (torch.randn(1, length, heads, 16).transpose(1, 2) for length, heads in [(140, 2), (400, 1), (400, 1)])
    options = {"return_lse": True, "softcap": 20.0 if is_packed else None}
    if is_packed:
        q = torch.randn(1, 2, 400, 16)
        options |= {"key_mask": torch.rand(1, 400) < 0.9, "documents": torch.arange(400)[None] // 330}
        k, v = (x.masked_fill(~options["key_mask"][:, None, :, None], torch.nan) for x in (k, v))

    def attend(tolerance):
        return fv.attention(q * 2, k, v, fv.Adaptive(tolerance, causal=causal, dense_below=100), **options)

    with with_period(1), short_segments(256):
        ours = attend(2.0)
    on_cpu = {"picker_for": lambda device: cpu_picking, "backend_for": lambda device: kernels.cpu}
    with mock.patch.multiple(kernels, **on_cpu), mock.patch.object(cpu_picking, "UNIT", TILE):
        theirs, dense = attend(2.0), attend(0)
    torch.testing.assert_close(ours, theirs)
    assert not torch.allclose(ours[0], dense[0], atol=0.01)


def kernels_for(dtype, size, is_packed=False, softcap=None, shape=(99, 400, True, 1, 2)):
    picker, (tiles, keys) = kernels.picker_for(torch.device("cpu")), draw_span(dtype, *shape, size, is_packed)
    with compilations() as found:
        grades = picker.grade(tiles, keys, softcap)
        picker.pick(tiles, grades, torch.zeros_like(grades.counts[..., 0]), shape[0], shape[1])
    assert [kernel.name for kernel in found] == ["survey", "rank", "probe", "write_lists"]
    assert all(kernel.metadata.shared <= SHARED_MEMORY[Driver.architecture] for kernel in found)
    assert not any(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]) for kernel in found)
    return found


@pytest.mark.parametrize("architecture", [80, 90])
@compiled
def test_inner_loops(architecture):
    Driver.architecture = architecture
    *walks, write_lists = kernels_for(torch.bfloat16, 128)
    for kernel in walks:
        spilled, loop = disassemble(kernel, "HGMMA" if architecture == 90 else "HMMA")
        assert spilled == 0
        # Keys and priors arrive ahead of their use, and levels leave 16 at a time.
        assert re.search(r"LDGSTS\S*\.128", loop)
        assert not re.search(r"LDG\.", loop)
        assert bool(re.search(r"STG\S*\.128", loop)) == (kernel.name == "rank")
        assert ("MUFU.EX2" in loop) == (kernel.name == "survey")
        if architecture == 90:
            assert loop.count("HGMMA") >= 2 * loop.count("WARPGROUP.ARRIVE")
            # A row stays in one warp. On Ampere two share it, and join their sums through shared memory.
            assert bool(re.search(r"\bSTS", loop)) == (kernel.name == "rank")
    assert disassemble(write_lists, "STG")[0] == write_lists.metadata.shared == 0


@pytest.mark.parametrize(("architecture", "dtype", "size"), [(90, torch.float16, 200), (80, torch.float32, 128)])
@compiled
def test_all_options_compile_and_fit(architecture, dtype, size):
    Driver.architecture = architecture
    for kernel in kernels_for(dtype, size, is_packed=True, softcap=30)[:3]:
        assert ("mma" in kernel.asm["ptx"]) == (dtype != torch.float32)


@pytest.mark.parametrize(
    ("architecture", "dtype", "size"), [(90, torch.bfloat16, 128), (80, torch.float16, 128), (80, torch.float32, 256)]
)
@compiled
def test_variances_compile_and_fit(architecture, dtype, size):
    Driver.architecture, k = architecture, torch.ones(1, 1, size, size)
    with compilations() as found:
        kernels.picker_for(k.device).variances(k.to(dtype), k[:, :, :1], k)
    assert found[0].metadata.shared <= SHARED_MEMORY[architecture]
    assert ("mma" in found[0].asm["ptx"]) == (dtype != torch.float32)


@compiled
def test_new_lengths_and_heads_compile_nothing():
    shapes = (1, 1, True, 1, 1), (1024, 32768, False, 2, 4)
    first, second = ([kernel.hash for kernel in kernels_for(torch.bfloat16, 128, shape=shape)] for shape in shapes)
    assert first == second


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [24, 128, 256])
@pytest.mark.parametrize("is_packed", [False, True])
def test_on_a_gpu(dtype, size, is_packed):
    check_variances(dtype, size, "cuda")
    with with_period(1):
        check(*draw_span(dtype, 1000, 7000, True, 2, 4, size, is_packed), 30.0 if is_packed else None, "cuda")
