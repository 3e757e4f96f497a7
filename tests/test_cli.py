import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from checkpoints import TEXT, save
from rich.console import Console

import foveate as fv
from foveate import analysis
from foveate.cli import main, printing

FIGURES = {"seconds", "attention_speedup", "peak_bytes", "density", "loss", "kl", "recall"}
FIGURES |= {"decoding_speed", "cache_bytes"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ("llama", "no-tokenizer", "no-weights", "cut-weights", "custom"):
        save(folder / name, "LlamaForCausalLM")
    save(folder / "few-words", "LlamaForCausalLM", vocab_size=8)
    save(folder / "bloom", "BloomForCausalLM")
    save(folder / "t5", "T5Model", d_ff=16, num_layers=1)
    save(folder / "vit", "ViTModel")
    for path in [*folder.glob("no-tokenizer/token*"), folder / "no-weights/model.safetensors"]:
        path.unlink()
    os.truncate(folder / "cut-weights/model.safetensors", 100)
    (folder / "custom/config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}')
    (folder / "custom/code.py").write_text("raise SystemExit('this code must not run')")
    (folder / "nothing").mkdir()
    texts = {
        "text.txt": TEXT.encode(),
        "windows.txt": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        "utf-16.txt": TEXT.encode("utf-16"),
        "zeros.bin": bytes(1000),
        "empty.txt": b"\n",
        "short.txt": b"abc",
    }
    for name, contents in texts.items():
        (folder / name).write_bytes(contents)
    return folder


@pytest.fixture
def run(files, capfd, monkeypatch):
    """`foveate compare` on a tiny model, as its status, stdout and stderr. Later options replace earlier ones."""
    monkeypatch.chdir(files)

    def run(*options):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["compare", "--model", "llama", "--text", "text.txt", *options])
        return stop.value.code or 0, *capfd.readouterr()

    return run


@pytest.fixture(scope="module")
def comparison(files):
    return analysis.compare(files / "llama", ["Window(7, 0)"], text=TEXT)


def python(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, *arguments], text=True, **options)


def test_json_is_one_object_with_the_models_own_attention_first(run):
    status, out, errors = run("--tokens", "300", "--method", "Window(7, 0)", "--method", "Causal()", "--json")
    report = json.loads(out)
    assert (status, report["model"], report["tokens"]) == (0, "llama", 300)
    assert [row["method"] for row in report["results"]] == ["own (sdpa)", "Window(7, 0)", "Causal()"]
    assert all(isinstance(row[figure], int | float) for row in report["results"] for figure in FIGURES)
    assert errors.splitlines() == ["Loading llama", "Warming up", "1/3 own (sdpa)", "2/3 Window(7, 0)", "3/3 Causal()"]


def test_a_figure_that_is_not_finite_is_null(run, tmp_path):
    model = save(tmp_path, "LlamaForCausalLM")
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    model.save_pretrained(tmp_path)
    _, out, _ = run("--model", str(tmp_path), "--method", "Window(7, 0)", "--json", "--plot", str(tmp_path / "a.png"))
    _, window = json.loads(out, parse_constant=pytest.fail)["results"]
    assert (window["loss"], window["kl"], window["recall"]) == (None, None, None)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_text_saved_on_windows_gives_the_same_figures(run):
    reports = [run("--text", name, "--method", "Sinks(4)", "--json")[1] for name in ("text.txt", "windows.txt")]
    clean, windows = ([(row["loss"], row["kl"]) for row in json.loads(report)["results"]] for report in reports)
    assert clean == windows


def test_the_table_fits_100_columns(run, comparison, monkeypatch):
    own, window = comparison.results
    window = replace(window, method="Sinks(4) | Window(1023, 0)", seconds=123.4, peak_bytes=2**34, loss=10.5, kl=0.25)
    window = replace(window, decoding_speed=None, cache_bytes=2**35)
    shown = replace(comparison, model="llama", results=[own, window])
    monkeypatch.setattr(analysis, "compare", lambda *args, **kwargs: shown)
    status, out, _ = run()
    *_, headings, _, _, last = out.splitlines()
    assert (status, max(map(len, out.splitlines())) <= 100) == (0, True)
    assert headings.split() == [
        "method",
        "seconds",
        "speed-up",
        "MiB",
        "density",
        "loss",
        "kl",
        "recall",
        "tokens/s",
        "MiB",
    ]
    assert last.startswith(window.method)
    assert {"123.4", "16,384", "10.500", "0.250", "-", "32,768"} < set(last.split())


def test_a_users_text_stays_text(run, comparison, monkeypatch, tmp_path):
    name, shown = "[red]$\\x$ :smile:\x1b[2J", "[red]$\\x$ :smile:\\x1b[2J"
    odd = replace(comparison, model=name, results=[replace(row, method=name) for row in comparison.results])
    monkeypatch.setattr(analysis, "compare", lambda *args, **kwargs: odd)
    _, out, _ = run("--plot", str(tmp_path / "plot.svg"))
    assert (out.count(shown), "\x1b" in out) == (3, False)
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    assert sum(shown in (node.text or "") for node in ElementTree.parse(tmp_path / "plot.svg", parser).iter()) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--method", "Windw(3, 0)"], "unknown method 'Windw': did you mean Window?"),
        (["--text", "missing\x1b.txt"], "cannot read missing\\x1b.txt: No such file"),
        (["--text", "nothing"], "cannot read nothing: it is a folder"),
        (["--text", "empty.txt"], "empty.txt is empty"),
        (["--text", "utf-16.txt"], "utf-16.txt is not UTF-8 text"),
        (["--text", "zeros.bin"], "zeros.bin is not UTF-8 text: it holds a NUL"),
        (["--text", "short.txt"], "short.txt is too short: it gives 4 of the 16 tokens"),
        (["--text", "short.txt", "--tokens", "500"], "it gives 4 of the 500 tokens"),
        (["--tokens", "513"], "llama takes at most 512 tokens, not 513"),
        (["--tokens", "0"], "at least 16 tokens, not 0"),
        (["--tokens", "many"], "--tokens"),
        (["--model", "no/such/folder"], "there is no such folder"),
        (["--model", "nothing"], "the folder has no config.json"),
        (["--model", "text.txt"], "it is a file"),
        (["--model", "no-tokenizer"], "tokenizer"),
        (["--model", "few-words"], "gives token 11, but the model knows 8"),
        (["--model", "custom"], "custom code"),
        (["--model", "bloom"], "cannot be switched"),
        (["--model", "t5"], "t5 is an encoder-decoder"),
        (["--model", "vit"], "vit is not a text model"),
        (["--device", "tpu"], "the device must be cpu, cuda or cuda:N, not 'tpu'"),
        (["--device", "cuda:99"], "there is no device cuda:99"),
        (["--dtype", "int8"], "the dtype must be one of float32, bfloat16, float16, not 'int8'"),
        (["--plot", "plot.txt"], "unknown format"),
        (["--plot", "missing/plot.png"], "cannot write"),
        (["--colour"], "--colour"),
    ],
    ids=lambda value: ascii(value[-1]) if isinstance(value, list) else "",
)
def test_bad_input_gets_one_line_before_the_weights_are_read(run, options, cause):
    status, out, errors = run(*options)
    [line] = errors.splitlines()
    assert (status != 0, out) == (True, "")
    assert line.startswith("foveate: ")
    assert cause in line


@pytest.mark.parametrize("model", ["no-weights", "cut-weights"])
def test_bad_weights_get_one_line(run, model):
    status, _, errors = run("--model", model)
    _, line = errors.splitlines()
    assert status == 1
    assert line.startswith(f"foveate: cannot use the model '{model}': ")


def test_a_refused_run_leaves_the_plots_path_as_it_was(run, tmp_path):
    (tmp_path / "old.png").write_text("old")
    assert [run("--plot", str(tmp_path / name), "--tokens", "1")[0] for name in ("old.png", "new.png")] == [1, 1]
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.png", "old")]


def test_a_failed_row_is_reported_after_the_others(run, comparison, monkeypatch, tmp_path):
    partial = replace(comparison, results=[*comparison.results, analysis.Row("Full()", error="out of memory")])
    monkeypatch.setattr(analysis, "compare", lambda *args, **kwargs: partial)
    status, out, errors = run("--plot", str(tmp_path / "plot.pdf"))
    assert (status, errors) == (1, "foveate: Full() failed: out of memory\n")
    assert "Window(7, 0)" in out
    assert out.split()[-2:] == ["Full()", "failed"]
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")


def test_the_results_outlive_a_plot_that_fails(run, comparison, monkeypatch, tmp_path):
    def compare(*args, **kwargs):
        tmp_path.rmdir()
        return comparison

    monkeypatch.setattr(analysis, "compare", compare)
    status, out, errors = run("--json", "--plot", str(tmp_path / "plot.png"))
    assert (status, len(json.loads(out)["results"]), len(errors.splitlines())) == (1, 2, 1)


def test_no_terminal_is_too_narrow_for_a_figure():
    table = printing.table("method", "cache", "tokens in\n800 GiB")
    table.add_row("Chunks(512)", "2.5 GiB", "2,621,440")
    for width in range(12, 40):
        console = Console(width=width, file=io.StringIO())
        console.print(table)
        assert all(word in console.file.getvalue() for word in ["Chunks", "2.5", "2,621,440"]), width


def test_ctrl_c_is_quiet(run, monkeypatch):
    def compare(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(analysis, "compare", compare)
    status, out, errors = run()
    assert (status, out, errors.strip()) == (130, "", "")


@pytest.mark.parametrize(("module", "status"), [("torch", -signal.SIGINT), ("transformers", 130)])
def test_ctrl_c_is_quiet_during_an_import(module, status):
    hook = f"lambda event, args: event == 'import' and args[0] == '{module}' and signal.raise_signal(signal.SIGINT)"
    start = "signal.signal(signal.SIGINT, signal.default_int_handler); import _foveate_entry; _foveate_entry.main()"
    result = python("-c", f"import signal, sys; sys.addaudithook({hook}); {start}", "compare")
    assert (result.returncode, result.stderr.strip()) == (status, "")


def test_running_out_of_memory_gets_one_line(run, monkeypatch):
    monkeypatch.setattr(analysis, "compare", lambda *args, **kwargs: torch.empty(2**60, dtype=torch.uint8))
    assert run() == (1, "", f"foveate: out of memory when asking for {2**60} bytes\n")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = python("-m", "foveate", "--version", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "")


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"foveate {fv.__version__}\n")


def without(packages, *arguments):
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    return python("-c", f"{hide}; from foveate.cli import main; main()", *arguments)


def test_help_needs_neither_transformers_nor_matplotlib():
    result = without(["transformers", "matplotlib"], "compare", "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert "--method SPEC" in result.stdout


@pytest.mark.parametrize("package", ["typer", "transformers"])
def test_a_missing_extra_says_how_to_install_it(package):
    result = without([package], "compare")
    assert result.returncode == 1
    assert result.stderr == f"foveate: the command line needs {package}: install it with pip install 'foveate[hf]'\n"
