"""Ring attention on 2, 3 and 4 gloo processes, against the float64 formulas."""

import itertools
import os
import random
import re
import subprocess
import sys

import pytest
import ring_workers as workers
import torch
from triton_processes import needs_triton, prepare

import foveate as fv

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the ranks are forked")
KINDS = ["", "padded", "packed", "padded packed"]
STREAMING = fv.Causal() & (fv.Sinks(2) | fv.Window(5, 0))
SEEDED = torch.Generator().manual_seed(0)
PATTERNS = [
    fv.Full(),
    fv.Causal(),
    fv.Window(3, 2),
    fv.Window(4, 1, dilation=3),
    STREAMING,
    fv.Chunks(7),
    fv.sparse_transformer(4),
    fv.sparse_transformer(6, "fixed", 2),
    fv.longformer(4, [0, 17]),
    fv.bigbird(2, 3, 1, 3),
    fv.Blocks(torch.rand(4, 20, 20, generator=SEEDED) < 0.3, 3),
]
ON_45_SLOTS = [
    fv.Neighborhood((9, 5), 3),
    fv.Neighborhood((11, 4), 2, dilation=2, causal=(True, False), offset=1) | fv.Global([0]),
    fv.Axial((5, 3, 3), 0, 1) | fv.Axial((5, 3, 3), 2),
    fv.Swin((9, 5), 3, shift=1),
    fv.Window(1, 1) | fv.Global(torch.rand(2, 45, generator=SEEDED) < 0.05),
]
METHODS = [
    fv.Linear(causal=True),
    fv.Linear(causal=False),
    fv.Linear("relu", causal=True, decay=0.9),
    fv.Linear(causal=True, decay=[0.5, 0.8, 0.99, 1], chunk=13),
    fv.Linear(fv.features.Polynomial(c=16.0), causal=False, chunk=9),
    fv.Performer(8, 16, causal=True),
    fv.Performer(8, 16, causal=False),
]


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    groups = {size: workers.Ranks(size, tmp_path_factory) for size in (2, 3, 4)}
    yield groups
    for group in groups.values():
        group.stop()


@pytest.fixture(params=[2, 3, 4])
def ranks(request, groups):
    return groups[request.param]


def test_shard_gather_and_positions(ranks):
    ranks.run(workers.check_layout)


@pytest.mark.parametrize("number", range(len(PATTERNS)), ids=list(map(repr, PATTERNS)))
def test_patterns(ranks, number):
    for seed, kind in enumerate([KINDS[0], KINDS[1 + (number + ranks.size) % 3]], 2 * number):
        ranks.run(workers.check_pattern, PATTERNS[number], 37 + seed, kind, seed + ranks.size)


@pytest.mark.parametrize("pattern", ON_45_SLOTS, ids=repr)
def test_patterns_over_slots(ranks, pattern):
    for kind in (KINDS[0], KINDS[ranks.size - 1]):
        ranks.run(workers.check_pattern, pattern, 45, kind, ranks.size)


@pytest.mark.parametrize("number", range(len(METHODS)), ids=list(map(repr, METHODS)))
def test_linear_methods(ranks, number):
    for seed, kind in enumerate([KINDS[0], KINDS[1 + (number + ranks.size) % 3]], 2 * number):
        ranks.run(workers.check_method, METHODS[number], 31 + seed, kind, seed + ranks.size)


@pytest.mark.parametrize("seed", range(30))
def test_random_combinations(groups, seed):
    draw = random.Random(seed)
    first, second, third = draw.sample(PATTERNS[1:] + ON_45_SLOTS, 3)
    pattern = draw.choice([first | second, first & second, first & (second | third), first | second & third])
    groups[2 + seed % 3].run(workers.check_pattern, pattern, 45, draw.choice(KINDS), seed)


@needs_triton
def test_on_the_triton_kernels(tmp_path_factory, monkeypatch):
    """In Triton's interpreter, which must be chosen before anything imports Triton."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    ranks, table = workers.Ranks(2, tmp_path_factory, "spawn"), fv.RelativeBias(torch.randn(4, 9, requires_grad=True))
    ranks.run(prepare, True)
    ranks.run(workers.check_pattern, STREAMING, 45, "padded packed", 0, torch.float32, table, sinks=True, lse=True)
    ranks.run(workers.check_pattern, fv.Causal(), 45, "", 0, torch.float32, fv.ALiBi(4))
    ranks.stop()


@pytest.mark.parametrize("length", [0, 1, 3, 5])
def test_fewer_tokens_than_chunks(groups, length):
    for kind in (KINDS[0], KINDS[3]):
        groups[4].run(workers.check_pattern, fv.longformer(2, [0]), length, kind, sinks=True, lse=True)
        for method in METHODS[-2:] if length else []:
            groups[4].run(workers.check_method, method, length, kind)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": fv.ALiBi(4), "scale": 0.5},
        {"bias": fv.ALiBi(torch.rand(4, generator=SEEDED).requires_grad_())},
        {"bias": fv.RelativeBias(torch.randn(4, 21, generator=SEEDED).requires_grad_(), offset=2)},
        {"bias": fv.RelativeBias(torch.randn(4, 5, 3, generator=SEEDED).requires_grad_(), (11, 4), 1)},
        {"softcap": 1.5, "sinks": True, "lse": True, "value_size": 5},
    ],
    ids=["alibi", "learned slopes", "table", "grid table", "cap, sinks and lse"],
)
def test_options(groups, options):
    groups[3].run(workers.check_pattern, fv.Full(), 45, **options)
    groups[2].run(workers.check_pattern, STREAMING, 45, "padded packed", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_dtypes(groups, dtype):
    groups[4].run(workers.check_pattern, fv.Causal(), 131, dtype=dtype)
    groups[4].run(workers.check_method, METHODS[0], 131, dtype=dtype)


def test_shards_of_many_tiles(groups):
    groups[2].run(workers.check_pattern, fv.Causal() & (fv.Sinks(4) | fv.Window(300, 0)), 801, "padded")
    groups[2].run(workers.check_method, fv.Linear(causal=True, decay=0.99), 401, "packed")


def test_dropout(groups):
    groups[3].run(workers.check_dropout)


def test_documents_changed_in_place(groups):
    groups[3].run(workers.check_changes_in_place)


@pytest.mark.parametrize("method", [fv.Causal(), METHODS[0]], ids=repr)
def test_checkpointing_compilation_and_autocast(groups, method):
    groups[2].run(workers.check_transforms, method)


@pytest.mark.parametrize("pattern", [*PATTERNS[1:9], *ON_45_SLOTS], ids=repr)
def test_transposed_plans(groups, pattern):
    for kind in ("packed", "padded packed"):
        groups[2].run(workers.check_transposed_plans, pattern, 45, kind)


def test_causal_work_is_balanced(ranks):
    pairs = ranks.run(workers.causal_pairs, 4099)
    assert max(pairs) < 1.1 * min(pairs) and sum(pairs) < 0.7 * 4099**2


@pytest.mark.parametrize("kind", KINDS)
def test_a_window_talks_to_neighbours_in_bytes_that_do_not_grow(groups, kind):
    short, long = (groups[4].run(workers.bytes_sent, fv.Window(7, 3), length, kind) for length in (240, 960))
    assert short == long
    for rank, (direct, _) in enumerate(long):
        assert [size > 0 for size in direct] == [abs(peer - rank) == 1 for peer in range(4)]


@pytest.mark.parametrize("method", [STREAMING, *METHODS[:2]], ids=repr)
def test_the_bytes_for_sinks_and_states_do_not_grow(groups, method):
    short, long = (groups[4].run(workers.bytes_sent, method, length, "padded packed") for length in (240, 960))
    assert short == long


def test_memory_falls_with_the_ranks(groups):
    peaks = [max(groups[size].run(workers.peak_memory, fv.Causal(), 384)) for size in (2, 3, 4)]
    assert peaks[0] > peaks[1] > peaks[2]


@pytest.mark.parametrize("pattern", [fv.Causal(), STREAMING, fv.longformer(4, [0])], ids=repr)
def test_traffic_is_what_is_sent(groups, pattern):
    assert groups[4].run(workers.tokens_sent, pattern, 101) == fv.distributed.traffic(pattern, 101, 4).tolist()


def test_traffic_in_the_docs():
    rows = re.findall(r"^\| `(.*)` \| (8|64) \| ([\d,]+) \| ([\d,.]+) \| (\d+) \|$", workers.DOCS.read_text(), re.M)
    assert len(rows) == 6
    for text, ranks, tokens, mebibytes, peers in rows:
        sent = fv.distributed.traffic(fv.parse(text.replace("\\|", "|")), 2**20, int(ranks))
        most = int(sent.sum(1).max())
        assert (tokens, mebibytes, int(peers)) == (f"{most:,}", f"{most / 256:,.0f}", (sent > 0).sum(1).max())


def test_errors_reach_every_rank(groups):
    groups[3].run(workers.check_errors)


def test_backward_passes_that_differ_are_an_error(groups):
    groups[3].run(workers.check_backward_passes_apart)


def test_layers_refuse_what_needs_the_whole_sequence(groups):
    groups[3].run(workers.check_layers_refuse)


@pytest.mark.parametrize("length", [2, 29])
def test_mixture_and_global_tokens(groups, length):
    groups[3].run(workers.check_mixture_and_global_tokens, length)


@pytest.mark.parametrize("pattern", [fv.Causal(), STREAMING, fv.Chunks(9), fv.longformer(2, [0])], ids=repr)
def test_operations_match_in_order_alone(groups, pattern):
    """As on NCCL at its strictest: nothing is buffered, and a rank's batch must end before its next one starts."""
    for length, kind in [(3, ""), (50, ""), (51, "padded packed")]:
        queues = groups[4].run(workers.operations_of, pattern, length, kind)
        while any(queues):
            left = sum(map(len, queues))
            heads = [queue[0] if queue else [] for queue in queues]
            for source, target in itertools.permutations(range(4), 2):
                sends = [x for x in heads[source] or [] if x[:2] == (True, target)]
                receives = [x for x in heads[target] or [] if x[:2] == (False, source)]
                assert not sends or not receives or [x[2] for x in sends] == [x[2] for x in receives]
                for send, receive in zip(sends, receives):
                    heads[source].remove(send)
                    heads[target].remove(receive)
            for queue, head in zip(queues, heads):
                if head == [] or heads == [None] * 4:
                    del queue[:1]
            assert sum(map(len, queues)) < left, f"a deadlock at {heads}"


def test_no_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        fv.distributed.shard(torch.zeros(4), 0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "hybrid fsdp"])
def test_beside_data_parallelism(groups, wrapper):
    groups[4].run(workers.check_data_parallel, wrapper)


def test_docs_on_four_ranks(groups):
    assert all(0 < loss < 10 for loss in groups[4].run(workers.run_docs))


@pytest.mark.parametrize(("size", "when"), [(3, "forward"), (2, "backward")])
def test_a_rank_that_dies_is_an_error(groups, size, when):
    *errors, _ = groups[size].run(workers.die, when)
    groups[size].stop()
    assert all(errors)


def test_torchrun(tmp_path):
    """The ranks meet through files, since a TCP store would listen on every interface."""
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path / 'agents'}", "--rdzv-conf=store_type=file"]
    script = [workers.DOCS.parent.parent / "benchmarks" / "ring.py", "--tokens=256", f"--store={tmp_path / 'ranks'}"]
    output = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--local-addr=127.0.0.1",
            *meeting,
            *script,
        ],
        env=os.environ | workers.LOOPBACK | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": ""},
        text=True,
        timeout=workers.PATIENCE,
    )
    errors = [float(row.split("|")[-2]) for row in output.splitlines()[2:]]
    assert len(errors) == 3 and max(errors) < 1e-5
