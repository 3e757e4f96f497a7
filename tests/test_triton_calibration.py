"""Calibrating the Triton kernels: the search and every candidate in the interpreter, and a few through the compiler."""

import json
import os
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from checks import check_case
from strategies import Case
from test_triton_compiler import kernels_for
from triton_processes import Driver, compiled, interpreted, needs_triton

import foveate as fv
from foveate.analysis.bench import calibrating, searches
from foveate.analysis.bench.calibrating import calibrate
from foveate.analysis.bench.ladder import Size
from foveate.analysis.bench.searches import Workload
from foveate.engine import vendor
from foveate.kernels import calibration
from foveate.kernels.calibration import CANDIDATES, HOST, KERNELS, TILINGS, trying

LISTED = fv.Blocks(torch.tensor([[1, 0], [1, 1]]).bool(), 66)
# The interpreter ignores warps and stages, and a head's size does not bear on how a tile walks.
SHAPES = {(x[:2], False): (row, x) for row in reversed(TILINGS) if "listed" not in row for x in TILINGS[row]}
SHAPES |= {(x[:2], True): (row, x) for row in reversed(TILINGS) if row[5:] not in ("64", "128") for x in TILINGS[row]}


def for_all_kernels(row, tiling):
    return {f"{kernel}-{row}": tiling for kernel in KERNELS}


@contextmanager
def stored(settings):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FOVEATE_CACHE_DIR=folder):
        calibration.path(HOST).write_text(json.dumps({"settings": settings}))
        calibration.reload()
        try:
            yield
        finally:
            calibration.reload()


@contextmanager
def launches(too_large=lambda tiling: False):
    """Collects each kernel's name and tiling, on a card that lacks the shared memory for some."""
    from triton import OutOfResources

    from foveate.kernels import triton as backend

    found, original = [], backend.launch

    def launch(kernel, programs, arguments, tiling, *others):
        found.append((kernel.__name__, tiling[:3]))
        if too_large(tiling):
            raise OutOfResources(2, 1, "shared memory")
        original(kernel, programs, arguments, tiling, *others)

    with mock.patch.object(backend, "launch", launch):
        yield found


@pytest.mark.parametrize(("row", "tiling", "listed"), [(*x, listed) for (_, listed), x in SHAPES.items()], ids=str)
@interpreted
def test_every_shape_of_tile_is_right(row, tiling, listed):
    precision, size = row.split("-")[:2]
    length = max(tiling[0], 64) + 11
    case = Case(LISTED if listed else fv.Causal() & (fv.Sinks(3) | fv.Window(50, 0)), 1, 1, 1, length, length)
    with stored(for_all_kernels(row, tiling)), launches() as found:
        check_case(case, torch.float16 if precision == "half" else torch.float32, size=int(size))
    assert set(found) == {(kernel, tiling[:3]) for kernel in KERNELS}


@pytest.mark.parametrize(
    ("architecture", "row", "tiling"),
    [(80, "half-64", (128, 64, 4, 3)), (90, "half-128", (128, 32, 4, 3)), (80, "half-64-listed", (64, 32, 4, 3))],
    ids=str,
)
@compiled
def test_candidates_compile_and_fit(architecture, row, tiling):
    Driver.architecture = architecture
    assert tiling in TILINGS[row]
    with trying(HOST, for_all_kernels(row, tiling)):
        found = kernels_for("listed" if "listed" in row else "ranges", torch.bfloat16, int(row.split("-")[1]))
    assert all(kernel.metadata.num_warps == tiling[2] for kernel in found)


@interpreted
def test_a_stored_tiling_that_fails_gives_way_to_the_built_in_one():
    case = Case(fv.sparse_transformer(5), 1, 1, 1, 70, 70)
    with stored(for_all_kernels("half-64", (128, 64, 8, 3))):
        with launches(lambda tiling: tiling.height == 128) as found:
            check_case(case, torch.float16)
        assert [kernel for kernel, tiling in found if tiling[0] == 128] == list(KERNELS)
        with launches(lambda tiling: True), pytest.raises(Exception, match="shared memory"):
            check_case(case, torch.float16)


@interpreted
def test_a_bias_keeps_the_built_in_tilings():
    with stored(for_all_kernels("half-64", (128, 64, 8, 3))), launches() as found:
        check_case(Case(fv.Window(9, 0), 1, 1, 1, 20, 20), torch.float16, bias=fv.ALiBi(1))
    assert {tiling for _, tiling in found} == {(64, 64, 4)}


@interpreted
def test_the_search_from_end_to_end():
    """On tiny calls, and on a clock by which narrow visits, few segments and many programs are fastest."""
    from foveate import kernels

    prepare, names = Workload.prepare, ["forward-half-64", "key_value_gradient-half-64-listed", "scan", "dec", "tiles"]
    fastest = {name: (64, 32, 4, 3) for name in CANDIDATES if "half" in name}
    fastest |= {"scan-segments": 0.25, "decode-programs": 1584, "tiles-from": 256}

    def tiny(workload, device):
        method = fv.bigbird(4) if isinstance(workload.method, type(fv.bigbird())) else workload.method
        size = Size(1, 1, 1, 64 if workload.mode == "decoding" else 30, 16)
        return prepare(workload._replace(size=size, method=method), device)

    def timed(call, device):
        *_, (name, value) = calibration._settings[device].items()
        return None, 1 if value == fastest[name] else 2

    def fewer(device):
        found = searches.searches_for(device)
        assert set(found) == set(CANDIDATES) - {"onednn", "step-pairs", "read-cost", "scan-elements", "whole-up-to"}
        return {name: search._replace(workloads=search.workloads[:2]) for name, search in found.items()}

    with (
        stored({}),
        launches(lambda tiling: tiling.warps == 8) as found,
        mock.patch.object(searches, "backend_for", kernels.backend_for),
        mock.patch.object(Workload, "prepare", tiny),
        mock.patch.multiple(calibrating, timed=timed, searches_for=fewer),
    ):
        rows = calibrate(names, device="cpu")["settings"]
        assert len(rows) == 6
        assert calibration.read(HOST) == {row["setting"]: fastest[row["setting"]] for row in rows}
    [dropped] = [dropped for row in rows for dropped in row["dropped"]]
    assert dropped["value"] == (128, 64, 8, 3)
    assert "shared memory" in dropped["problem"]
    assert {("forward", (128, 64, 4)), ("key_value_gradient", (64, 32, 4))} <= set(found)


@interpreted
def test_each_search_times_the_setting_that_it_names():
    from foveate.engine import passes
    from foveate.kernels.triton.settings import tiling_for
    from foveate.planning import Packing

    for name, search in searches._on_gpu(HOST).items():
        for workload in search.workloads if name.startswith(KERNELS) else ():
            q = torch.empty(()).expand(1, 1, workload.size.length, 1)
            plan, kernel = passes.plan(q, q, workload.method, Packing(), True), name.split("-")[0]
            for one in plan.transposed if kernel == "key_value_gradient" else plan.passes:
                arguments = kernel, one, *[workload.size.head_size] * 2, 1, False, workload.dtype, HOST
                assert tiling_for(*arguments)[:3] == search.built_in[:3]
                with trying(HOST, {name: (1, 2, 3, 4)}):
                    assert tiling_for(*arguments)[:3] == (1, 2, 3)


@interpreted
def test_cards_have_their_own_files_and_crossovers():
    def card(name):
        properties = SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=132)
        return mock.patch("torch.cuda.get_device_properties", lambda device: properties)

    def is_outrun(length, size):
        return vendor._is_outrun(SimpleNamespace(shape=(1, 8, length, size), device=device, is_cuda=True), length)

    with stored({}):
        with card("one"):
            path = calibration.path(device := torch.device("cuda:0"))
            assert not is_outrun(2**20, 64)
            path.write_text('{"settings": {"tiles-from": 4096}}')
            calibration.reload()
            assert [is_outrun(*x) for x in [(4096, 128), (4095, 128), (4096, 96)]] == [True, False, False]
            assert calibration.path(torch.device("cuda:1")) == path
            with mock.patch("triton.__version__", "9"):
                assert calibration.read(device) == {}
        with card("another"):
            assert calibration.read(device) == {}


@needs_triton
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_search_on_a_card():
    with stored({}):
        rows = calibrate(["forward-half-64", "decode", "tiles"], device="cuda")["settings"]
        assert [row["dropped"] for row in rows] == [[]] * 4
        check_case(Case(fv.Window(140, 0), 1, 2, 1, 300, 300), torch.float16, "cuda", size=64)
