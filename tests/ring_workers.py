"""Groups of gloo processes on the loopback interface, and the checks that every rank of one runs."""

import copy
import multiprocessing.connection
import os
import random
import re
import sys
import traceback
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import assert_as_accurate, results
from method_oracle import formula
from oracle import dense_attention, dense_bias, documents_of, visible
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import foveate as fv
from foveate import kernels
from foveate.analysis.measuring import peak_bytes
from foveate.distributed import attention, gather, shard
from foveate.distributed.ring import Ring
from foveate.engine import passes
from foveate.planning.dense import count_pairs

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
PATIENCE = 120  # seconds, which only a hang uses up
DOCS = Path(__file__).parent.parent / "docs" / "distributed.md"
CPU = torch.device("cpu")


class Ranks:
    """Processes that start when they are first needed, and again after a failure, which may have left them apart."""

    def __init__(self, size, folders, start="forkserver"):
        self.size, self.folders, self.members = size, folders, []
        self.context = multiprocessing.get_context(start)

    def run(self, function, *arguments, **options):
        """What `function` returns on each rank that survives it."""
        if not self.members:
            self._start()
        for _, pipe in self.members:
            pipe.send((function, arguments, options))
        pipes, answers = [pipe for _, pipe in self.members], {}
        try:
            while waiting := [pipe for pipe in pipes if pipe not in answers]:
                ready = multiprocessing.connection.wait(waiting, PATIENCE)
                assert ready, "the ranks hang"
                try:
                    error, answers[ready[0]] = ready[0].recv()
                except EOFError:
                    error, answers[ready[0]] = None if function is die else "a rank has died", None
                assert error is None, error
        except BaseException:
            self.stop()
            raise
        return [answers[pipe] for pipe in pipes]

    def stop(self):
        for process, pipe in self.members:
            process.kill()
            process.join()
            pipe.close()
        self.members = []

    def _start(self):
        # One process imports PyTorch for all.
        context, store = self.context, self.folders.mktemp("ring") / "store"
        context.set_forkserver_preload(["foveate", "pytest", "torch._dynamo", "torch.distributed.fsdp"])
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, self.size, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self.members.append((process, ours))


def serve(rank, size, store, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=2 * PATIENCE), size, rank)
    while True:
        function, arguments, options = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((None, function(*arguments, **options)))
        except BaseException:
            pipe.send((f"rank {rank}: {traceback.format_exc()}", None))


def packing(kind, length, seed, batch=2):
    """Runs of padding and documents, from one token to several shards long. Labels recur."""
    draw = random.Random(seed)

    def runs(labels):
        row = []
        while len(row) < length:
            row += [draw.choice(labels)] * draw.randint(1, draw.choice([2, 1 + length // 4, 1 + length]))
        return row[:length]

    key_mask = torch.tensor([runs([1, 1, 0]) for _ in range(batch)]).bool() if "padded" in kind else None
    return key_mask, torch.tensor([runs([3, -1, 2**40]) for _ in range(batch)]).long() if "packed" in kind else None


def shards(key_mask, documents):
    given = {"key_mask": key_mask, "documents": documents}
    return {name: shard(x, 1) for name, x in given.items() if x is not None}


def qkv(length, dtype=torch.float64, batch=2, heads=4, kv_heads=2, size=8, value_size=8):
    shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)
    return [torch.randn(batch, count, length, width).to(dtype) for count, width in shapes]


def compare(ring, oracle, inputs, upstream, key_mask, specified, terms=1):
    """Rank 0 checks the ring's outputs and gradients. `inputs` are `q`, `k` and `v`, then what all ranks share."""
    local = [shard(x, 2) for x in inputs[:3]]
    if key_mask is not None:
        local[1:] = [x.masked_fill(~shard(key_mask, 1)[:, None, :, None], torch.nan) for x in local[1:]]
    found, count = results(ring, [*local, *inputs[3:]], [shard(x, 2) for x in upstream]), len(upstream)
    found[: count + 3] = [gather(x.detach(), 2) for x in found[: count + 3]]
    for x in found[count + 3 :]:
        dist.all_reduce(x)
    if dist.get_rank() == 0:
        assert found[0].dtype == inputs[0].dtype and found[0].isfinite().all()
        exact = results(oracle, [x.double() for x in inputs], upstream)
        plain = exact if inputs[0].dtype == torch.float64 else results(oracle, inputs, upstream)
        for index, versions in enumerate(zip(found, plain, exact, strict=True)):
            versions = [x.transpose(1, 2)[specified] if index < count else x for x in versions]
            assert_as_accurate(*versions, f"result {index}", terms if index >= count + 3 else 1)


def check_pattern(pattern, length, kind="", seed=0, dtype=torch.float64, bias=None, sinks=False, lse=False, **options):
    key_mask, documents = packing(kind, length, seed)
    inputs = qkv(length, dtype, value_size=options.pop("value_size", 8)) + [torch.randn(4).to(dtype)] * sinks
    values = None if bias is None else bias.slopes if isinstance(bias, fv.ALiBi) else bias.table
    learns = values is not None and values.requires_grad
    inputs += [values.detach().to(dtype)] if learns else []
    mask, specified = visible(pattern, 2, 4, length, length, key_mask, documents)
    upstream = [torch.randn(2, 4, length, inputs[2].shape[3]).to(dtype) * specified[:, None, :, None]]
    upstream += [torch.randn(2, 4, length).to(dtype) * specified[:, None] * mask.any(3)] * lse

    def oracle(q, k, v, *others):
        own = others[-1] if learns else values
        added = 0.0 if bias is None else dense_bias(bias, own.to(q.dtype), 2, length, length, key_mask, documents)
        return dense_attention(q, k, v, mask, sink_logits=others[0] if sinks else None, bias=added, **options)[
            : 1 + lse
        ]

    def ring(q, k, v, *others):
        own = bias
        if learns:
            own = (
                fv.ALiBi(others[-1])
                if isinstance(bias, fv.ALiBi)
                else fv.RelativeBias(others[-1], bias.grid, bias.offset)
            )
        given = {"bias": own, "sink_logits": others[0] if sinks else None, **shards(key_mask, documents), **options}
        found = attention(q, k, v, pattern, return_lse=lse, **given)
        return found if lse else (found,)

    compare(ring, oracle, inputs, upstream, key_mask, specified, terms=length**2)


def check_method(method, length, kind="", seed=0, dtype=torch.float64):
    key_mask, documents = packing(kind, length, seed)
    inputs = qkv(length, dtype, value_size=6)
    specified = formula(method, *inputs, key_mask, documents)[1]
    upstream = [torch.randn(2, 4, length, 6).to(dtype) * specified[:, None, :, None]]

    def oracle(q, k, v):
        return (formula(method, q, k, v, key_mask, documents)[0],)

    def ring(q, k, v):
        return (attention(q, k, v, method, **shards(key_mask, documents)),)

    compare(ring, oracle, inputs, upstream, key_mask, specified)


def check_layout():
    for length in (0, 1, 2, 5, 8, 23):
        x = torch.randn(3, length, 2, requires_grad=True)
        whole = gather(shard(x, 1), -2)
        assert torch.equal(whole, x) and torch.equal(gather(shard(x > 0, 1), 1), x > 0)
        (gradient,) = torch.autograd.grad(whole.sum() * (dist.get_rank() + 1), x)
        dist.all_reduce(gradient)
        assert torch.equal(gradient, torch.full_like(x, sum(range(dist.get_world_size() + 1))))
        for seed, kind in enumerate(["", "padded", "packed", "padded packed"] * 2):
            key_mask, documents = packing(kind, length, seed, batch=3)
            expected = torch.zeros(3, length, dtype=torch.long)
            for b, rows, _, positions, *_ in documents_of(3, length, length, key_mask, documents, voids=False):
                expected[b, rows] = positions
            found = fv.distributed.positions(shard(x, 1), 1, **shards(key_mask, documents))
            assert torch.equal(found.expand(3, -1), shard(expected, 1))


def check_dropout():
    """With the identity for values, the output is the weights."""
    length, (q, k, _) = 48, qkv(48)
    v, mask = torch.eye(length).double().expand(2, 2, -1, -1), torch.ones(length, length, dtype=torch.bool)

    def ring(q, k, v):
        torch.manual_seed(1)
        return (attention(q, k, v, dropout_p=0.25),)

    kept = gather(ring(*(shard(x, 2) for x in (q, k, v)))[0], 2) != 0
    assert abs(kept.double().mean() - 0.75) < 0.02
    # No pair of chunks repeats another's mask, although all ranks have one seed.
    assert len(kept[0, 0].unfold(0, 8, 8).unfold(1, 8, 8).reshape(36, 64).unique(dim=0)) == 36

    def oracle(q, k, v):
        return dense_attention(q, k, v, mask, gain=kept.double() / 0.75)[:1]

    compare(ring, oracle, [q, k, v], [torch.randn(2, 4, length, length).double()], None, mask[:2])


def check_changes_in_place():
    """One rank's documents change between calls, and the others must not keep their schedules."""
    (q, k, v), documents = qkv(24), torch.zeros(2, 24, dtype=torch.long)
    local = shard(documents, 1)
    for edge in (0, 0, 1, 2, 1, 0):
        documents[:] = torch.arange(24) < edge
        local.copy_(shard(documents, 1))
        with torch.inference_mode(edge == 1):
            out = attention(*(shard(x, 2) for x in (q, k, v)), fv.Causal(), documents=local)
        expected = dense_attention(q, k, v, visible(fv.Causal(), 2, 4, 24, 24, None, documents)[0])[0]
        torch.testing.assert_close(out, shard(expected, 2))


def check_transforms(method):
    inputs = [shard(x, 2) for x in qkv(37, torch.float32)]
    upstream = [torch.randn_like(inputs[0])]

    def ring(q, k, v):
        return (attention(q * 2, k, v, method) + 1,)

    expected = results(ring, inputs, upstream)
    for variant in (lambda *x: checkpoint(ring, *x, use_reentrant=False), torch.compile(ring, backend="eager")):
        torch.testing.assert_close(results(variant, inputs, upstream), expected, rtol=0, atol=0)
    expected = results(ring, [x.bfloat16() for x in inputs], upstream)
    with torch.autocast("cpu", torch.bfloat16):
        found = results(ring, inputs, upstream)
    assert found[0].dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


def check_transposed_plans(pattern, length, kind):
    """A GPU's backward pass reads the transposed passes, which the CPU's does not."""
    q, k, v = (shard(x, 2).requires_grad_() for x in qkv(length))
    with mock.patch.object(kernels.cpu, "NEEDS_TRANSPOSED", True), calls_of(passes, "forward") as calls:
        attention(q, k, v, pattern, **shards(*packing(kind, length, 1)))
    for plan in (call.args[3] for call in calls):
        sizes = plan.shape[2:]
        assert torch.equal(count_pairs(plan.passes, *sizes), count_pairs(plan.transposed, *sizes[::-1]).mT)


@contextmanager
def calls_of(owner, name):
    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as spy:
        yield spy.call_args_list


def causal_pairs(length):
    with calls_of(passes, "forward") as calls:
        attention(*(shard(x, 2) for x in qkv(length, torch.float32, 1, 1, 1)), fv.Causal())
    return sum(kernels.cpu.computed_pairs(call.args[0], *call.args[2:]) for call in calls)


def bytes_sent(method, length, kind=""):
    """To each rank directly, and in all collectives, by a first call and its backward pass."""
    slots = torch.arange(length)[None]
    given = shards(slots >= 3 if "padded" in kind else None, slots // (length // 3) if "packed" in kind else None)
    q, k, v = (shard(x, 2).requires_grad_() for x in qkv(length, torch.float32, 1, 1, 1))
    with calls_of(dist, "batch_isend_irecv") as batches, calls_of(dist, "all_to_all_single") as collectives:
        attention(q, k, v, method, **given).sum().backward()
    direct = [0] * dist.get_world_size()
    for operation in (operation for call in batches for operation in call.args[0]):
        direct[operation.group_peer] += operation.tensor.nbytes * (operation.op is dist.isend)
    return direct, sum(call.args[1].nbytes for call in collectives)


def tokens_sent(pattern, length):
    """To each rank, by a forward pass."""
    inputs = [shard(x, 2) for x in qkv(length, batch=1)]
    attention(*inputs, pattern)
    with calls_of(dist, "batch_isend_irecv") as batches:
        attention(*inputs, pattern)
    sends = [operation for call in batches for operation in call.args[0] if operation.op is dist.isend]
    return [sum(x.tensor.shape[2] for x in sends if x.group_peer == peer) // 2 for peer in range(dist.get_world_size())]


def peak_memory(method, length):
    q, k, v = (shard(x, 2).requires_grad_() for x in qkv(length, torch.float32, 1, 32, 32, 128, 128))
    return peak_bytes(lambda: attention(q, k, v, method).sum().backward(), CPU)


def check_errors():
    """The last rank is the odd one. After each error, the group still works."""
    is_odd, (q, k, v) = dist.get_rank() == dist.get_world_size() - 1, qkv(4)
    usual, flags = {"q": q, "k": k, "v": v, "method": fv.Causal()}, torch.ones(2, 4, dtype=torch.bool)
    total, redrawn = 4 * dist.get_world_size(), fv.Performer(8, causal=True)
    redrawn.redraw()
    for problem, odd, others in [
        ("the shapes of q, k and v", {"v": v[..., :4]}, {}),
        ("the length", dict(zip("qkv", qkv(6))), {}),
        ("the dtype", dict(zip("qkv", qkv(4, torch.float32))), {}),
        (r"the method: rank 0 has Causal\(\), rank \d has Window\(3, 0\)", {"method": fv.Window(3, 0)}, {}),
        ("the method", {"method": redrawn}, {"method": fv.Performer(8, causal=True)}),
        ("the method", *({"method": fv.Global(torch.arange(total)[None] == slot)} for slot in (0, 1))),
        ("key_mask", {"key_mask": flags}, {}),
        ("documents", {"documents": flags.long()}, {}),
        ("bias", {"bias": fv.ALiBi([1, 2, 3, 4])}, {"bias": fv.ALiBi(4)}),
        ("scale", {"scale": 2}, {}),
        ("softcap", {"softcap": 2}, {}),
        ("dropout_p", {"dropout_p": 0.1}, {}),
        ("sink_logits", {"sink_logits": torch.zeros(4)}, {}),
        ("what needs gradients", {"k": k.clone().requires_grad_()}, {}),
    ]:
        with pytest.raises(ValueError, match=f"ranks disagree on {problem}"):
            attention(**usual | (odd if is_odd else others))
    with pytest.raises(ValueError, match="ranks disagree on the function"):
        gather(q, 2) if is_odd else attention(**usual)
    for problem, odd in [("q must be a tensor", {"q": None}), ("key_mask must be", {"key_mask": flags[:1]})]:
        with pytest.raises((TypeError, ValueError) if is_odd else RuntimeError, match=problem):
            attention(**usual | (odd if is_odd else {}))
    # Only rank 0 has a document that is too long for the layout.
    documents = shard(torch.arange(total).clamp(min=1).expand(2, -1), 1)
    with pytest.raises((ValueError, RuntimeError), match="too small"):
        attention(q, k, v, fv.Blocks(flags[:1, :1], 1), documents=documents)
    for problem, refused in [
        ("Nystrom", {"method": fv.Nystrom(2)}),
        ("Mask", {"method": fv.Causal() & fv.Mask(flags)}),
        ("Rule", {"method": fv.Rule(lambda b, h, i, j: i > j)}),
        ("not Tensor", {"bias": torch.zeros(4, 4)}),
        ("self-attention", {"q": q[:, :, :1]}),
        ("not a pair", {"documents": (flags, flags)}),
        ("cannot honour softcap", {"method": fv.Linear(causal=True), "softcap": 3}),
        ("holds 1 tokens", {"method": fv.Swin(1, 1)}),
        ("group must be", {"group": "all"}),
    ]:
        with pytest.raises((TypeError, ValueError), match=problem):
            attention(**usual | refused)
    torch.manual_seed(0)
    check_pattern(fv.Causal(), 9)


def die(when):
    """The last rank ends abruptly. Each other leaves the group once it has an error, as a script would."""
    q, k, v = (x.requires_grad_() for x in qkv(8))
    out = attention(q, k, v)
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        os._exit(1)
    try:
        attention(q, k, v) if when == "forward" else out.sum().backward()
    except RuntimeError as error:
        return str(error)


class Model(torch.nn.Module):
    def __init__(self, group=None):
        super().__init__()
        torch.manual_seed(0)
        self.positions = fv.nn.LearnedPositions(64, 16, group=group)
        self.blocks = torch.nn.ModuleList(
            fv.nn.EncoderBlock(16, 2, group=group, **options)
            for options in [
                {"method": fv.Causal(), "kv_heads": 1, "positions": fv.nn.Rotary(8), "checkpoint": True},
                {"method": fv.Window(5, 0), "positions": fv.nn.RelativeTable(2, 3), "sink_logits": True},
                {"method": fv.Linear(fv.features.Exp(8), causal=True)},
            ]
        )
        self.double()

    def forward(self, x, key_mask, documents):
        x = self.positions(x, key_mask, documents)
        for block in self.blocks:
            x = block(x, key_mask, documents)
        return (x.square() * key_mask[..., None]).sum()


def check_data_parallel(wrapper):
    """Two replicas, of two ranks each, get the gradients of one process."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "sequence"))
    alone, model = Model(), copy.deepcopy(Model(mesh["sequence"]))
    batch = torch.randn(4, 27, 16).double(), *packing("padded packed", 27, 3, batch=4)
    alone(*batch).backward()
    if wrapper == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model.blocks, model):
            wrapped = fully_shard(module, mesh=init_device_mesh("cpu", (4,)) if wrapper == "fsdp" else mesh)
    local = [shard(x.chunk(2)[mesh["data"].get_local_rank()], 1, group=mesh["sequence"]) for x in batch]
    # Both average over the ranks.
    (wrapped(*local) * 4).backward()
    for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(found.grad if wrapper == "ddp" else found.grad.full_tensor(), expected.grad)
    with pytest.raises(ValueError, match="one axis"):
        attention(*qkv(4), group=mesh)


def check_layers_refuse():
    group, x = dist.group.WORLD, torch.zeros(1, 4, 16)
    layer = fv.nn.Attention(16, 2, method=fv.Causal(), group=group).with_kv_heads(1)
    for problem, refused in [
        ("no context or cache", lambda: layer.new_cache(1)),
        ("no context or cache", lambda: layer(x, cache=fv.nn.Attention(16, 2).new_cache(1))),
        ("no context or cache", lambda: layer(x, x)),
        ("gives no weights", lambda: layer.weights(x, [0])),
        ("DecoderBlock takes no group", lambda: fv.nn.DecoderBlock(16, 2, group=group)),
        ("DecoderBlock takes no group", lambda: fv.nn.DecoderBlock(16, 2, attention=layer)),
        ("DecoderBlock takes no group", lambda: fv.nn.DecoderBlock(16, 2, cross_attention=layer)),
        ("cannot honour Relative", lambda: fv.nn.Attention(16, 2, score="relative", group=group)),
        ("cannot honour Additive", lambda: fv.nn.Attention(16, 2, score="additive", group=group)),
        ("cannot honour Nystrom", lambda: fv.nn.EncoderBlock(16, 2, method=fv.Nystrom(2), group=group)),
        ("gloo cannot send", lambda: Ring(group).check_sends(torch.device("cuda"))),
        # Only rank 0 holds the last position.
        ("has 13 tokens", lambda: fv.nn.LearnedPositions(12, 16, group=group)(shard(torch.zeros(1, 13, 16), 1))),
    ]:
        with pytest.raises(ValueError, match=problem):
            refused()


def check_mixture_and_global_tokens(length):
    """The tokens join the whole sequence, ahead of the cut. Gradients are averaged over the ranks, as by DDP."""
    tokens = fv.nn.GlobalTokens(16, 2, every=5).double()
    options = {"experts": 4, "method": fv.Causal() & (fv.Window(5, 0) | tokens.pattern), "positions": fv.nn.Rotary(4)}
    alone, layer = (fv.nn.MixtureOfHeads(16, 4, group=group, **options).double() for group in (None, dist.group.WORLD))
    layer.load_state_dict(alone.state_dict())
    x, key_mask, documents = tokens(torch.randn(2, length, 16).double(), *packing("padded packed", length, 2))[:3]
    local = [shard(whole, 1) for whole in (x, key_mask, documents)]

    def outcome(layer, out, x, key_mask):
        loss = fv.nn.balancing_loss(layer, x, key_mask)
        total = out.square().sum() + loss
        return out, loss, *torch.autograd.grad(total, [tokens.weight, *layer.parameters()], retain_graph=True)

    expected = outcome(alone, alone(x, None, key_mask, documents)[key_mask], x, key_mask)
    found = outcome(layer, gather(layer(local[0], None, *local[1:]), 1)[key_mask], *local[:2])
    for gradient in found[2:]:
        dist.all_reduce(gradient.div_(dist.get_world_size()))
    torch.testing.assert_close(found, expected)


def check_backward_passes_apart():
    """The last rank runs another call's backward pass, and then skips one."""
    is_odd, (q, k, v) = dist.get_rank() == dist.get_world_size() - 1, (x.requires_grad_() for x in qkv(4))
    for call in (lambda: attention(q, k, v), lambda: attention(q, k, v, fv.Linear(causal=True)), lambda: gather(q, 2)):
        with pytest.raises(ValueError, match="rank 0 has the backward pass of call"):
            [call(), call()][is_odd].sum().backward()
        out = call()
        with pytest.raises(ValueError, match="rank 0 has the backward pass of call"):
            call() if is_odd else out.sum().backward()
    check_pattern(fv.Causal(), 9)


def operations_of(pattern, length, kind):
    """In a new schedule's forward and backward pass: each batch's `(sends, peer, bytes)`, or None for a collective."""
    q, k, v = (shard(x, 2).requires_grad_() for x in qkv(length, value_size=5))
    log = mock.Mock(wraps=mock.Mock(batch_isend_irecv=dist.batch_isend_irecv, all_to_all_single=dist.all_to_all_single))
    with mock.patch.multiple(dist, batch_isend_irecv=log.batch_isend_irecv, all_to_all_single=log.all_to_all_single):
        attention(q, k, v, pattern, **shards(*packing(kind, length, length))).sum().backward()
    return [
        [(x.op is dist.isend, x.group_peer, x.tensor.nbytes) for x in arguments[0]] if "batch" in name else None
        for name, arguments, _ in log.mock_calls
    ]


def run_docs():
    """The page's samples define the functions that its ranks would call."""
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL):
        exec(sample, names)
    names["attend"]()
    return names["train"]()
