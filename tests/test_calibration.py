"""`foveate bench --calibrate`: the search, its file, and that no stored setting changes a result."""

import json
import os
import random
from unittest import mock

import pytest
import torch
from checks import check_case
from method_oracle import check_method
from strategies import Case

import foveate as fv
from foveate.analysis.bench import calibrating, searches
from foveate.analysis.bench.calibrating import calibrate
from foveate.analysis.bench.ladder import Size
from foveate.analysis.bench.searches import Search, Workload
from foveate.cli import main
from foveate.engine import vendor
from foveate.kernels import calibration, cpu
from foveate.kernels.calibration import CANDIDATES, HOST, setting, trying
from foveate.kernels.cpu import onednn

CPU_SETTINGS = "onednn", "step-pairs", "read-cost", "scan-elements", "whole-up-to", "tiles-from"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEATE_CACHE_DIR", str(folder := tmp_path / "a café"))
    folder.mkdir()
    calibration.reload()
    yield folder
    calibration.reload()


def store(settings):
    calibration.path(HOST).write_text(json.dumps({"settings": settings}))
    calibration.reload()


@pytest.fixture
def script(monkeypatch):
    """Searches one setting on a clock of its own. `cost(value, length)` is a call's time, and `result` its result."""

    def script(cost, result=lambda value: 1.0, name="read-cost", search=None):
        clock = [0.0]

        def prepare(workload, device):
            def call():
                clock[0] += cost(value := setting(device, name), workload.size.length)
                return [torch.tensor(result(value))]

            return call

        def timed(call, device):
            start = clock[0]
            return call(), clock[0] - start

        workloads = [Workload(fv.Full(), Size(1, 1, 1, length, 1), "forward") for length in (1, 2)]
        monkeypatch.setattr(Workload, "prepare", prepare)
        monkeypatch.setattr(calibrating, "timed", timed)
        found = {name: search or Search(12, CANDIDATES[name], workloads)}
        monkeypatch.setattr(calibrating, "searches_for", lambda device: found)

    return script


def run(capfd, *options):
    with pytest.raises(SystemExit) as stop:
        main(["bench", "--calibrate", "--device", "cpu", *options])
    return stop.value.code or 0, *capfd.readouterr()


@pytest.mark.parametrize(
    ("costs", "winner", "speedup"),
    [
        ({6: (0.8, 0.8), 24: (0.5, 0.5)}, 24, 2.0),
        ({6: (0.97, 0.97)}, 12, 1.0),
        ({6: (0.2, 1.2), 48: (1.0, 0.64)}, 48, 1.25),
    ],
    ids=["the fastest", "not clearly", "slower on one call"],
)
def test_who_wins(script, costs, winner, speedup):
    script(lambda value, length: costs.get(value, (1, 1))[length - 1])
    store({"read-cost": 3, "step-pairs": 2**17})
    [row] = calibrate(device="cpu")["settings"]
    assert (row["built_in"], row["before"], row["value"], row["speedup"]) == (12, 3, winner, pytest.approx(speedup))
    assert calibration.read(HOST) == {"step-pairs": 2**17} | ({} if winner == 12 else {"read-cost": winner})
    assert setting(HOST, "read-cost", 12) == winner


def test_a_lucky_candidate_must_win_again(script):
    seen = set()

    def cost(value, length):
        seen.add((value, length) if length == 2 or (6, 2) not in seen else "again")
        return 0.5 if value == 6 and "again" not in seen else 1

    script(cost)
    assert calibrate(device="cpu")["settings"][0]["value"] == 12
    assert "again" in seen


def test_wrong_and_failing_candidates_are_dropped(script, capfd):
    def result(value):
        if value == 48:
            raise RuntimeError("out of resource:\n[shared] memory")
        return {3: 1.01, 6: torch.nan}.get(value, 1.0)

    script(lambda value, length: {12: 1, 24: 0.5}.get(value, 0.1), result)
    status, out, _ = run(capfd)
    assert status == 0
    assert out.splitlines()[3].split() == ["read-cost", "12", "12", "24", "2.00×"]
    assert "read-cost cannot be 48: RuntimeError: out of resource: [shared] memory" in out
    assert out.count("its result differs") == 2
    assert "1 of 1 changed" in out


@pytest.mark.parametrize(("built_in", "wins_from"), [(512, 256), (512, 2048), (512, None), (None, 1024), (512, 512)])
def test_the_crossover_to_sdpa_is_found(script, built_in, wins_from):
    def cost(value, length):
        return 1 if value is None or length < value else 0.8 if wins_from and length >= wins_from else 1.3

    script(cost, name="tiles-from", search=searches._tiles_from(built_in, 2048, [64], torch.float32))
    calibrate(device="cpu")
    assert setting(HOST, "tiles-from", built_in) == wins_from


def test_an_interrupt_leaves_the_file_and_the_settings_as_they_were(script, folder):
    def cost(value, length):
        if value == 24:
            raise KeyboardInterrupt
        return 1

    script(cost)
    store({"read-cost": 3})
    with pytest.raises(KeyboardInterrupt):
        calibrate(device="cpu")
    assert list(folder.iterdir()) == [calibration.path(HOST)]
    assert (calibration.read(HOST), setting(HOST, "read-cost")) == ({"read-cost": 3}, 3)


def test_the_whole_search_on_small_calls(monkeypatch, capfd, folder):
    prepare = Workload.prepare

    def small(workload, device):
        size = Size(1, 1, 1, min(workload.size.length, 256), 8)
        method = fv.Neighborhood((16, 16), 3) if isinstance(workload.method, fv.Neighborhood) else workload.method
        return prepare(workload._replace(size=size, method=method), device)

    monkeypatch.setattr(Workload, "prepare", small)
    monkeypatch.setattr(calibrating, "ROUNDS", 1)
    monkeypatch.setattr(calibrating, "SHORTEST_SAMPLE", 0)
    folder.rmdir()
    status, out, _ = run(capfd, "--json")
    rows = json.loads(out)["settings"]
    assert status == 0
    assert [row["setting"] for row in rows] == list(CPU_SETTINGS[not onednn.KEEPS_PRECISION :])
    assert all(row["built_in"] in CANDIDATES[row["setting"]] and not row["dropped"] for row in rows)
    assert calibration.read(HOST) == {row["setting"]: row["value"] for row in rows if row["value"] != row["built_in"]}


def test_bad_requests_are_refused_before_the_search(capfd, folder, monkeypatch):
    monkeypatch.setattr(calibrating, "_Contest", None)
    assert "unknown setting 'steps'" in run(capfd, "steps")[2]
    assert "no option but" in run(capfd, "--tokens", "512")[2]
    calibration.path(HOST).mkdir()
    assert "it is a folder" in run(capfd)[2]
    (folder / "file").touch()
    monkeypatch.setenv("FOVEATE_CACHE_DIR", str(folder / "file"))
    assert "FOVEATE_CACHE_DIR" in run(capfd)[2]
    assert calibration.read(HOST) == {}


DAMAGE = {
    "empty": b"",
    "truncated": b'{"settings": {"read-cost": 6',
    "not JSON": b"read-cost = 6",
    "not UTF-8": '{"settings": {"read-cost": 6}}'.encode("utf-16"),
    "deep": b"[" * 60000,
    "long number": b'{"settings": {"read-cost": ' + b"9" * 9000 + b"}}",
    "a list": b"[1]",
    "null": b'{"settings": null}',
    "wrong types": b'{"settings": {"read-cost": 6.0, "onednn": 1, "step-pairs": "131072", "tiles-from": {}}}',
    "absurd": b'{"settings": {"read-cost": NaN, "step-pairs": 0, "whole-up-to": 1000000, "tiles-from": -1, "x": 1}}',
    "illegal": b'{"settings": {"forward-half-64-listed": [128, 64, 8, 3], "forward-half-64": [64, 128, 4, 3]}}',
}


@pytest.mark.parametrize("damage", [*DAMAGE, "huge", "folder"])
def test_a_damaged_file_costs_only_speed(damage):
    path = calibration.path(HOST)
    path.mkdir() if damage == "folder" else path.write_bytes(DAMAGE.get(damage, b"{"))
    if damage == "huge":
        os.truncate(path, 2**30)
    check_case(Case(fv.Window(40, 0), 1, 2, 1, 90, 90), torch.float32)
    assert calibration.read(HOST) == {}


def test_good_entries_outlive_bad_ones_and_an_editor():
    text = json.dumps({"settings": {"read-cost": 6, "step-pairs": 1, "forward-half-64": [64, 32, 4, 3]}}, indent=2)
    calibration.path(HOST).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert calibration.read(HOST) == {"read-cost": 6, "forward-half-64": (64, 32, 4, 3)}


def test_other_devices_and_versions_have_their_own_files(monkeypatch):
    store({"read-cost": 6})
    changes = [(torch, "__version__", "9"), (fv, "__version__", "9"), (torch.cpu, "get_capabilities", dict)]
    for change in changes:
        with mock.patch.object(*change):
            assert calibration.read(HOST) == {}
    assert calibration.read(torch.device("meta")) == {}
    assert calibration.read(HOST) == {"read-cost": 6}
    monkeypatch.delenv("FOVEATE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "elsewhere")
    assert calibration.folder().parts == ("elsewhere", "foveate")


def test_the_file_is_read_once():
    with mock.patch.object(calibration, "read", wraps=calibration.read) as read:
        for pattern in fv.Causal(), fv.Window(9, 0), fv.Linear("elu", causal=True):
            fv.attention(*torch.randn(3, 1, 2, 600, 8), pattern)
    assert read.call_count == 1


@pytest.mark.parametrize("turn", range(max(len(CANDIDATES[name]) for name in CPU_SETTINGS)))
def test_every_candidate_on_the_cpu_is_right(turn):
    draws = {name: random.Random(name).sample(CANDIDATES[name], len(CANDIDATES[name])) for name in CPU_SETTINGS}
    store(settings := {name: values[turn % len(values)] for name, values in draws.items()})
    assert calibration.read(HOST) == settings
    for pattern, length in (fv.Causal() & (fv.Sinks(3) | fv.Window(400, 0)), 900), (fv.Window(30, 30), 380):
        check_case(Case(pattern, 1, 2, 1, length, length), torch.float32)
    check_case(Case(fv.Causal(), 1, 8, 2, 256, 256), torch.float32, size=32, lse=False)
    check_method(fv.Linear("elu", causal=True), Case(fv.Causal(), 1, 4, 2, 300, 300), torch.float32)


def test_settings_reach_a_plan_that_was_cached_under_others():
    def steps(length, settings):
        q = torch.randn(1, 8, length, 8)
        with trying(HOST, settings), mock.patch.object(cpu, "_attend") as attend:
            fv.attention(q, q, q, fv.Window(300, 0), softcap=None if length < 512 else 9.0)
        return [step.rows for call in attend.call_args_list for step in call.args[5]]

    assert steps(384, {"whole-up-to": 256})
    assert not steps(384, {"whole-up-to": 384})
    assert len(steps(1024, {"step-pairs": 2**17})) > len(steps(1024, {"step-pairs": 2**21}))
    assert len(steps(1024, {"read-cost": 3})) != len(steps(1024, {"read-cost": 48}))


def test_onednn_is_never_used_where_it_could_round(monkeypatch):
    monkeypatch.setattr(onednn, "KEEPS_PRECISION", False)
    store({"onednn": True})
    assert not onednn.is_faster()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("tiles_from", [256, None])
def test_a_compiled_first_call_follows_the_file(tiles_from, dynamic):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    def attend(q):
        return fv.attention(fv.attention(q, q, q, fv.Causal()), q, q, fv.Full())

    store({"tiles-from": tiles_from})
    torch.compiler.reset()
    graphs, q = [], torch.randn(1, 8, 256, 32)
    out = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend=backend)(q)
    assert graphs[0].count("foveate.attend") == (2 if tiles_from else 0)
    assert vendor._is_outrun(q, 256) == bool(tiles_from)
    assert torch.equal(out, attend(q))
