import itertools
import json
import math
import random
from functools import partial

import pytest
import torch
from checkpoints import END, LETTERS, START, encoded, save

import foveate as fv
from foveate import analysis
from foveate.analysis import passes, quality
from foveate.analysis.setup import Setup
from foveate.analysis.tuning import _stretches, surveying
from foveate.analysis.tuning.candidates import DENSE, Candidate, Cost, Plan, candidates, mixtures
from foveate.analysis.tuning.judging import recall_share
from foveate.analysis.tuning.searching import Budget, Trial, choose
from foveate.cli import main
from foveate.hf.heads import SplitModel
from foveate.hf.substituting import last_pairs

TEXT = "".join(random.Random(1).choices(LETTERS, k=4000))
LADDER = [Plan(str(step), (), 10 * 0.9**step, step) for step in range(20)]  # the first is dense


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save(folder / "llama", "LlamaForCausalLM", max_position_embeddings=2048)
    save(folder / "other", "LlamaForCausalLM", max_position_embeddings=2048, initializer_range=0.2)
    save(folder / "bert", "BertForMaskedLM", "<s> $A </s>")
    save(folder / "headless", "BertModel", "<s> $A </s>")
    save(folder / "mistral", "MistralForCausalLM", num_key_value_heads=2, sliding_window=200)
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture(autouse=True)
def counted_time(monkeypatch):
    """A clock that counts pairs, so that every machine makes the same choices."""
    timed_pass = passes.timed_pass

    def steadily(call, device):
        return call(), last_pairs(call.args[1].args[0]) / 1e6

    def counted_pass(model, tokens, tape=None):
        hidden, is_switched = timed_pass(model, tokens, tape)[0], model.model.config._attn_implementation == "foveate"
        return hidden, 10.0, fv.hf.density(model.model) if is_switched else 1.0

    monkeypatch.setattr(surveying, "_steadily", steadily)
    monkeypatch.setattr(surveying, "medians_in_turns", lambda calls, *_: [float(call().numel()) for call in calls])
    monkeypatch.setattr(passes, "timed_pass", counted_pass)
    monkeypatch.setattr(passes, "needs_repeats", lambda *_: False)


@pytest.fixture
def run(files, capfd, monkeypatch):
    monkeypatch.chdir(files)

    def run(command, *options):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([command, "--model", "llama", "--text", "text.txt", "--tokens", "512", "--device", "cpu", *options])
        return stop.value.code or 0, *capfd.readouterr()

    return run


def test_mixtures_are_the_best_plans_for_every_multiplier():
    draw, offered = random.Random(0), [Candidate("window", str(number), 0) for number in range(4)]
    costs = [{DENSE: Cost(1, 0)} | {x: Cost(1.2 * draw.random(), draw.random()) for x in offered} for _ in range(4)]
    plans = [Plan("", (), 4, 0), *mixtures(costs)]
    assert all(x.seconds > y.seconds and x.error < y.error for x, y in itertools.pairwise(plans))
    for multiplier in (1.3**power for power in range(-20, 20)):
        every = itertools.product(*(layer.values() for layer in costs))
        least = min(sum(seconds + multiplier * error for seconds, error in choices) for choices in every)
        assert min(x.seconds + multiplier * x.error for x in plans) == pytest.approx(least)


def chosen(kl_of_a_step, ladders=(LADDER[1:],)):
    """The search, on stretches where each step of the ladder costs that much."""
    tried = []

    def trial(plan, stretch):
        tried.append((plan, stretch))
        return Trial(plan.name, stretch, 1, 1, kl=plan.error * kl_of_a_step[stretch])

    return *choose(LADDER[0], ladders, Budget(kl=10.5), len(kl_of_a_step), trial), tried


def test_the_search_keeps_a_margin_and_checks_once_on_new_text():
    plan, check, tried = chosen([1, 1.4, 9])
    assert (plan, check.stretch) == (LADDER[7], 1)
    assert [stretch for _, stretch in tried[-2:]] == [0, 1]
    assert len(tried) <= 6


def test_a_failed_check_steps_back_and_its_text_no_longer_counts_as_unused():
    plan, check, _ = chosen([1, 2, 2])
    assert (plan, check.stretch) == (LADDER[3], 2)
    assert chosen([1, 2])[:2] == (LADDER[3], None)
    assert chosen([1, 2, 4])[:2] == (LADDER[1], None)
    assert chosen([1, math.nan, 1])[:2] == (LADDER[0], None)


def test_a_later_family_must_be_clearly_faster():
    nearly = LADDER[5]._replace(name="mixed", seconds=0.99 * LADDER[5].seconds)
    assert chosen([1, 1], [[LADDER[5]], [nearly]])[0] == LADDER[5]


def test_a_plan_with_far_more_error_than_one_that_failed_gets_no_pass():
    assert chosen([9, 9], [[LADDER[2]], LADDER[5:]])[2] == [(LADDER[2], 0)]


def test_each_part_of_the_budget_binds():
    trial, budget = partial(Trial, "", 0, 1, 1), Budget(0.01, 0.9, 0.05)
    assert budget.holds(trial(kl=0.01, recall=0.91, hidden_error=9))
    assert not budget.holds(trial(kl=0.0, recall=0.91), share=0.7)
    assert not budget.holds(trial(kl=0.0, recall=math.nan))
    assert [budget.holds(trial(hidden_error=error)) for error in (0.04, 0.06)] == [True, False]


def test_recall_is_a_share_with_the_error_of_the_tokens_that_change():
    own, hits = torch.tensor([[1.0, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 0]])
    assert recall_share(hits, own) == (0.75, 0.5)
    assert recall_share(hits, 0 * own) == (None, None)


def test_crossovers_and_the_line_through_noisy_times():
    gaps = {128: -1.0, 256: 2.0, 512: 3.0, 1024: 1.0, 2048: -4.0, 4096: -9.0}
    assert (surveying.crossover(gaps, causal=True), surveying.crossover(gaps, causal=False)) == (512, 2048)
    timings = [surveying.Timing(number, DENSE, 100, seconds) for number, seconds in enumerate([9.0, 1.0, 1.2])]
    assert [x.seconds for x in surveying.smoothed(timings)] == [1.2] * 3
    timings = [surveying.Timing(0, DENSE, pairs, 1 + pairs / 4) for pairs in (4, 8, 20)]
    assert [x.seconds for x in surveying.smoothed(timings)] == pytest.approx([2, 3, 6])


@torch.inference_mode()
@pytest.mark.parametrize(("name", "projection"), [("LlamaForCausalLM", "o_proj"), ("GPT2LMHeadModel", "attn.c_proj")])
def test_a_layers_error_is_the_change_in_its_projection_against_the_residual_stream(name, projection, tmp_path):
    model, task = save(tmp_path, name), quality.next_tokens(encoded(TEXT[:512]))
    offered, rows = candidates(512, causal=True), surveying._rows(task)
    found = surveying.survey(SplitModel(model), task, offered, True, lambda doing: None)
    outputs = []
    for path, module in model.named_modules():
        if path.endswith((f".1.{projection}", f".1.self_attn.{projection}", ".0")):
            module.register_forward_hook(lambda module, inputs, output: outputs.append(output[0][rows]))
    for method in (None, fv.ByLength({0: None, 128: fv.parse(offered[-1].text)})):
        fv.hf.apply(model, [None, method, None])(task.tokens[None])
    before, dense, _, windowed = outputs
    expected = ((windowed - dense).square().sum(1) / (before + dense).square().sum(1)).mean()
    assert found.costs[1][offered[-1]].error == pytest.approx(float(expected), rel=1e-4)
    assert found.costs[1][DENSE].error == 0


@pytest.mark.parametrize(("name", "marks"), [("llama", []), ("bert", [END])])
def test_stretches_share_no_text_and_each_has_the_models_marks(files, name, marks):
    size = 299 - len(marks)
    expected = [[START, *encoded(TEXT[start : start + size]), *marks] for start in (0, size, 2 * size)]
    assert _stretches(Setup.of(files / name, TEXT, 300, "cpu", None), is_fixed=True) == expected
    assert _stretches(Setup.of(files / name, TEXT[: 2 * size], None, "cpu", None), is_fixed=False) == expected[:2]


@pytest.mark.parametrize(
    ("name", "tokens", "budget"),
    [
        ("llama", 1280, {"kl": 0.1, "recall": 0}),
        ("bert", 512, {"kl": 0.3}),
        ("headless", 512, {"hidden_error": 0.6}),
        ("mistral", 512, {"kl": 0.5, "recall": 0}),
    ],
)
def test_compare_finds_what_the_check_found(files, name, tokens, budget):
    policy = analysis.tune(files / name, text=TEXT, tokens=tokens, device="cpu", **budget)
    measured, measure = policy.measured, next(iter(budget))
    assert measured["outcome"] == "checked"
    stretch = measured["policy"]["stretch"]
    assert [x["stretch"] for x in measured["trials"]].count(stretch) == 2  # the model's own pass, and the check
    text = TEXT[stretch * (tokens - 1 - (name in ("bert", "headless"))) :]
    _, dense, row = analysis.compare(files / name, ["Full()", policy], text=text, tokens=tokens, device="cpu").results
    assert 0 < getattr(row, measure) == pytest.approx(measured["policy"][measure], rel=1e-3)
    assert getattr(row, measure) <= budget[measure]
    assert row.density < dense.density


def test_the_command_writes_a_policy_that_compare_takes_for_that_model_only(run):
    status, out, _ = run("tune", "--kl", "0.5", "--recall", "0", "--output", "ma stratégie.json")
    assert (status, "holds the budget on text that the search did not use" in out) == (0, True)
    status, out, _ = run("compare", "--policy", "ma stratégie.json", "--json")
    assert [row["method"] for row in json.loads(out)["results"]][1:] == ["Policy(ma stratégie.json)"]
    assert json.loads(out)["results"][1]["decoding_speed"] > 0
    for model, reason in [("other", "other weights"), ("bert", "model_type is 'llama'")]:
        status, out, errors = run("compare", "--policy", "ma stratégie.json", "--model", model)
        assert (status, out, reason in errors) == (1, "", True)


def test_it_says_when_nothing_beats_dense(run):
    assert "Nothing beats dense attention" in run("tune", "--kl", "0")[1]
    policy = fv.Policy.from_json(run("tune", "--kl", "0", "--json")[1])
    assert (policy, policy.layers) == (fv.Policy.load("policy.json"), [{0: "Full()"}] * 3)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--kl", "nan"], "kl must be a finite number"),
        (["--recall", "98"], "from 0 to 1, not 98"),
        (["--tokens", "100"], "at least 256 tokens"),
        (["--tokens", "2048"], "half for the search and half for the check"),
        (["--output", "text.txt"], "must end in one of .json"),
        (["--output", "nowhere/policy.json"], "cannot write"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(run, options, reason):
    status, out, errors = run("tune", *options)
    assert (status, out, errors.count("\n"), reason in errors) == (1, "", 1, True)
