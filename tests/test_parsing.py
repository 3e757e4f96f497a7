"""`fv.parse` on methods that are not patterns."""

import pytest
import torch

import foveate as fv
from foveate.features import Exp, Polynomial

METHODS = [
    fv.Linear(causal=True),
    fv.Linear("relu", causal=True, decay=[0.5, 0.75], chunk=4),
    fv.Linear(Polynomial(2, c=0.5), causal=False),
    fv.LocalLinear(3, Exp(8, 12), causal=True),
    fv.Performer(8, 16, causal=True, seed=3),
    fv.Linformer(16, 4),
    fv.Nystrom(4),
    fv.Mix(fv.Sinks(1) | fv.Window(3, 0), fv.Pooled(4, causal=True)),
    fv.ByLength({0: fv.Causal(), 6: fv.Mix(fv.Linear(causal=True), fv.Causal() & fv.Strided(3))}),
]


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_parse_reads_what_repr_writes(method):
    parsed, inputs = fv.parse(repr(method)), torch.randn(3, 1, 2, 12, 8)
    parsed.load_state_dict(method.state_dict())
    assert repr(parsed) == repr(method)
    assert torch.equal(fv.attention(*inputs, parsed), fv.attention(*inputs, method))


@pytest.mark.parametrize("prefix", ["", "features.", "fv.features."])
def test_a_feature_map_may_have_a_prefix(prefix):
    assert repr(fv.parse(f"fv.Linear(features={prefix}Exp(8), causal=True)").features) == "Exp(8, 8)"


def test_weights_start_from_a_fixed_seed_and_leave_the_generator_alone():
    def weights():
        state = torch.get_rng_state()
        found = torch.stack(list(fv.parse("Mix(Linformer(8, 2), Linformer(8, 2))").parameters())[1:])
        assert torch.equal(torch.get_rng_state(), state)
        return found

    first = weights()
    torch.manual_seed(1)
    assert torch.equal(weights(), first)
    assert len(first.unique(dim=0)) == 4


def test_the_limit_on_weights_is_for_the_whole_text():
    assert fv.parse("Linformer(10, 5)", most_weights=100).rank == 5
    with pytest.raises(ValueError, match="100 weights at most"):
        fv.parse("Mix(Linformer(10, 3), Linformer(10, 3))", most_weights=100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("linear(causal=True)", "did you mean Linear"),
        ("Linear()", "missing a required .*'causal'"),
        ("Linear(Exp, causal=True)", "Exp needs brackets"),
        ("Linear(print('ran'), causal=True)", "unknown method 'print'"),
        ("Linear(lambda x: print('ran'), causal=True)", "must be literal"),
        ("Linear(torch.nn.ReLU(), causal=True)", "expected a method"),
        ("Linear(Causal(), causal=True)", "features"),
        ("features.Nystrom(4)", "unknown method 'Nystrom'"),
        ("Polynomial(2)", "a feature map, not a method"),
        ("Method()", "unknown method"),
        ("Causal() & Nystrom(4)", "is not a pattern"),
        ("Mix(Exp(8))", "method must be"),
        ("Mix(*[Causal()])", "must be literal"),
        ("Mix(Causal() and Sinks(4))", "not `or` and `and`"),
        ("ByLength({0: Full(), 0: Causal()})", "each given once"),
        ("ByLength({[0]: Full()})", "must be numbers"),
        ("ByLength({**{0: Full()}})", "must be literal"),
        ("Linformer(16384, 16384)", "weights at most"),
        pytest.param(f"Adaptive({'9' * 400}, causal=True)", "too large", id="no float"),
        pytest.param("Mix(" * 17 + "Full()" + ")" * 17, "16 deep", id="too deep"),
        pytest.param("Mix(" + "Full(), " * 256 + ")", "256 methods", id="too many"),
    ],
)
def test_parse_refuses_with_the_cause(text, message, capsys):
    with pytest.raises(ValueError, match=message):
        fv.parse(text)
    assert capsys.readouterr().out == ""
