"""The kernels that read pages, against their formula, and how the CPU's divides its work."""

import pytest
import torch
from checks import assert_as_accurate
from paging_oracle import LAYOUTS, Decoding, check_decoding, drawn, formula

from foveate import kernels
from foveate.kernels.cpu import fused, paging
from foveate.kernels.cpu.page_reads import Scratch, View
from foveate.kernels.paging import PAGE, Pages, Visits
from foveate.kernels.scoring import Scoring


@pytest.fixture
def limits(monkeypatch):
    """Small pools then take the paths of large ones."""

    def limit(least, piece, threads):
        monkeypatch.setattr(paging, "LEAST", least)
        monkeypatch.setattr(paging, "PIECE", piece // threads)
        monkeypatch.setattr(paging, "INT8_PIECE", piece // threads)
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)

    return limit


def reads_for(case):
    inputs = case.inputs()
    paging.decode(*inputs)
    [found] = inputs[2].derived.values()
    return found.reads


@pytest.mark.parametrize("seed", range(160))
def test_drawn_pools_words_and_layouts(seed, device, limits):
    if seed % 4:
        limits(*[(0, 2**12, 2), (2**12, 2**15, 3), (2**13, 2**17, 8)][seed % 4 - 1])
    check_decoding(drawn(seed), device)


@pytest.mark.parametrize("storage", [None, torch.float32, torch.int8])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_float64_loses_nothing(layout, storage, device, limits):
    limits(2**12, 2**16, 4)
    case = Decoding(
        (500, 130), q_len=3, layout=layout, sight="window", dtype=torch.float64, storage=storage, sinks=True
    )
    check_decoding(case, device, paging.decode)


@pytest.mark.parametrize("seed", range(20))
def test_products_serve_where_the_fused_kernel_does_not(seed, device, limits, monkeypatch):
    limits(2**10, 2**12, 1)
    monkeypatch.setattr(fused, "serves", lambda *_: False)
    check_decoding(drawn(seed), device, paging.decode)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_read_in_place_by_a_matrix_unit(dtype, limits, monkeypatch):
    limits(2**10, 2**14, 4)
    monkeypatch.setattr(fused, "has_matrix_unit", lambda dtype: dtype.itemsize == 2)
    check_decoding(Decoding((700, 90), q_len=2, sight="window", dtype=dtype, sinks=True))


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("scale", [0.0, -0.3, 40.0])
def test_any_scale_beside_sinks_that_are_huge_or_off(scale, softcap, device, limits):
    limits(2**12, 2**15, 2)
    q, pool, visits, _ = Decoding((300, 0, 70), q_len=2, layout="ring").inputs(device)
    scoring = Scoring(scale, softcap, sink_logits=torch.tensor([-torch.inf, 1e4, -1e4, 0], device=device))
    found = kernels.pager_for(q.device).decode(q, pool, visits, scoring)
    for versions in zip(found, formula(q, pool, visits, scoring, q.dtype), formula(q, pool, visits, scoring)):
        assert_as_accurate(*versions)


@pytest.mark.parametrize("layout", ["runs", "scattered", "by head"])
def test_nan_in_a_sequence_or_a_padded_query_reaches_no_other(layout, device, limits):
    limits(2**12, 2**15, 2)
    q, pool, visits, scoring = Decoding((300, 0, 200, 9), q_len=2, layout=layout).inputs(device)
    visits.words[2, :, 0] = 0
    expected, _ = formula(q, pool, visits, scoring)
    q[0], q[1], q[2, :, 0] = torch.nan, torch.nan, torch.nan
    found, _ = kernels.pager_for(q.device).decode(q, pool, visits, scoring)
    assert found[0].isnan().all()
    torch.testing.assert_close(found[1:].cpu(), expected[1:].float())


def test_layers_of_other_shapes_share_their_visits(device, limits):
    limits(2**12, 2**15, 2)
    visits = None
    for change in [{}, {"kv_heads": 1}, {"heads": 8}, {"storage": torch.int8}, {"softcap": 2.0}, {"size": 32}]:
        q, pool, own, scoring = Decoding((400, 150), q_len=3, sight="window", **change).inputs(device)
        visits = visits or own
        found, _ = kernels.pager_for(q.device).decode(q, pool, visits, scoring)
        torch.testing.assert_close(found.cpu(), formula(q, pool, own, scoring)[0].float())


@pytest.mark.parametrize(("kv_heads", "threads", "tiles"), [(1, 8, 8), (3, 2, 2), (2, 6, 3), (8, 4, 1)])
def test_one_long_sequence_is_read_in_place_by_every_thread(kv_heads, threads, tiles, limits):
    limits(2**12, 2**15, threads)
    first, *rest = reads = reads_for(Decoding((1001,), 24, kv_heads))
    assert all(isinstance(read, View) for read in reads) and len(first.owners) == tiles
    assert sum(read.width for read in rest) == 1001 % tiles


@pytest.mark.parametrize(
    ("case", "most"),
    [
        (Decoding((100,), 9, 3, size=64, value_size=64), 1),
        (Decoding((600,) * 32), 1),
        (Decoding(tuple(range(40, 200, 5))), 1),
        (Decoding((2500,), 2, 1, size=64, value_size=64, layout="ring", sight="window"), 3),
    ],
    ids=["short", "even batch", "uneven batch", "ring"],
)
def test_common_steps_take_few_reads(case, most):
    assert len(reads_for(case)) <= most


@pytest.mark.parametrize("change", [{"storage": torch.int8}, {"storage": torch.float16}, {"layout": "scattered"}])
def test_copies_come_in_pieces(change, limits):
    limits(2**15, 2**16, 2)
    pool = (case := Decoding((2000, 3, 700), **change)).inputs()[1]
    sizes = [read.take(pool.keys, 1, Scratch()).numel() * 8 for read in reads_for(case)]
    assert max(sizes) <= 2**16 and sum(sizes) < 1.25 * 2703 * 256


def test_the_highest_bit_and_gaps_within_a_word(device, limits):
    limits(0, 2**16, 1)
    pool, q = Pages(*torch.randn(2, 1, 4, PAGE, 16, device=device)), torch.randn(1, 2, 1, 16, device=device)
    words = torch.tensor([-(2**63), -1, 0b1111 | -1 << 10, 2**63 - 1], device=device).view(1, 1, 1, 4)
    inputs = q, pool, Visits(torch.arange(4, dtype=torch.int32, device=device)[None, None], words, {}), Scoring(0.25)
    for found, expected in zip(kernels.pager_for(q.device).decode(*inputs), formula(*inputs)):
        torch.testing.assert_close(found.cpu(), expected.float())
