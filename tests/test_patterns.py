"""Patterns as values, their masks, and `fv.parse`."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import visible
from strategies import draw_case
from torch.nn.attention import flex_attention

import foveate as fv


def rows(mask):
    return ["".join(".#"[seen] for seen in row) for row in mask.tolist()]


@pytest.mark.parametrize(
    ("pattern", "picture"),
    [
        (fv.Causal(), "####.. #####. ######"),
        (fv.Window(3, 0), "####.. .####. ..####"),
        (fv.Window(1, 1, dilation=2), ".#.#.# ..#.#. ...#.#"),
        (fv.Strided(3), "#..#.. .#..#. ..#..#"),
        (fv.Chunks(4), "####.. ....## ....##"),
        (fv.Sinks(2), "##.... ##.... ##...."),
        (fv.Global([4]), "....#. ###### ....#."),
        (fv.longformer(2, [0]), "#.###. #..### #...##"),
        (fv.sparse_transformer(2), ".###.. #.###. .#.###"),
        (fv.sparse_transformer(2, "fixed"), ".###.. .#.##. .#.###"),
    ],
    ids=repr,
)
def test_the_last_three_of_six_rows(pattern, picture):
    assert rows(pattern.mask(3, 6)) == picture.split()


@pytest.mark.parametrize("seed", range(60))
def test_masks_follow_the_definitions(seed):
    case = draw_case(seed, 150)
    expected, _ = visible(case.pattern, case.batch, case.heads, case.q_len, case.kv_len)
    found = case.pattern.mask(case.q_len, case.kv_len, batch=case.batch, heads=case.heads)
    assert torch.equal(found.expand_as(expected), expected)


def test_a_rule_takes_flex_attentions_functions():
    document = torch.arange(50) // 20
    mask_mod = flex_attention.and_masks(lambda b, h, i, j: j <= i + h, lambda b, h, i, j: document[i] == document[j])
    expected = flex_attention.create_mask(mask_mod, 1, 3, 50, 50, "cpu")
    assert torch.equal(fv.Rule(mask_mod).mask(50, 50, heads=3), expected[0])


@pytest.mark.parametrize("blocks", [1, 3, 7, 9, 40])
def test_bigbirds_random_blocks_are_distinct_and_within_the_length(blocks):
    mask, block = fv.bigbird(4).mask(4 * blocks - 1, 4 * blocks - 1), torch.arange(blocks)
    layout = mask[::4, ::4]
    assert torch.equal(mask, layout.repeat_interleave(4, 0).repeat_interleave(4, 1)[:-1, :-1])
    fixed = ((block[:, None] - block).abs() <= 1) | (block < 2) | (block[:, None] < 2)
    assert layout[fixed].all()
    assert torch.equal((layout & ~fixed).sum(1), (~fixed).sum(1).clamp(max=3))


def test_bigbirds_random_blocks_follow_the_seed_and_are_spread_evenly():
    layouts = torch.stack([fv.bigbird(1, 1, 0, 3, seed).mask(31, 31) for seed in range(300)])
    assert len(layouts.unique(dim=0)) == 300
    shares = layouts.float().mean(0)[~torch.eye(31, dtype=torch.bool)]
    # Each is the mean of 300 draws with a chance of 0.1.
    assert (shares - 0.1).abs().max() < 5 * (0.09 / 300) ** 0.5


def test_patterns_are_immutable_values():
    pattern = fv.Causal() & (fv.Sinks(4) | fv.Window(7, 0))
    assert pattern == copy.deepcopy(pattern) == pickle.loads(pickle.dumps(pattern)) != fv.Causal()
    assert len({pattern, copy.deepcopy(pattern)}) == 1
    assert fv.Causal() & fv.Causal() & fv.Full() == fv.Causal()
    with pytest.raises(AttributeError):
        fv.Sinks(4).count = 5
    with pytest.raises(TypeError, match="`and`"):
        _ = fv.Causal() and fv.Sinks(4)


size = st.integers(1, 99)
leaves = st.one_of(
    st.builds(fv.Causal),
    st.builds(fv.Window, size, size, size),
    st.builds(fv.Strided, size),
    st.builds(fv.Chunks, size),
    st.builds(fv.Sinks, size),
    st.builds(fv.longformer, st.just(8), st.lists(size, max_size=3)),
    st.builds(fv.bigbird, size, seed=size),
    st.builds(fv.sparse_transformer, size, st.sampled_from(["strided", "fixed"])),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.recursive(leaves, lambda x: st.builds(fv.Pattern.__or__, x, x) | st.builds(fv.Pattern.__and__, x, x)))
def test_parse_reads_what_repr_writes(pattern):
    assert fv.parse(repr(pattern)) == pattern


def test_parse_takes_keywords_prefixes_and_tables():
    assert fv.parse(" fv.longformer(4, global_tokens=[0, 2])\n") == fv.longformer(4, [0, 2])
    assert rows(fv.parse("Blocks([[1, 0], [1, 1]], size=2)").mask(3, 3)) == ["##.", "##.", "###"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("window(3, 0)", "did you mean Window"),
        ("Causal", "needs brackets"),
        ("Window(3)", "missing a required argument: 'after'"),
        ("Window(-1, 0)", "at least 0"),
        ("Window(1.5, 0)", "must be an integer"),
        ("Window(1 + 1, 0)", "must be literal"),
        ("Causal() and Sinks(4)", "not `or` and `and`"),
        ("Window(3, 0", "cannot read"),
        ("", "cannot read"),
        ("print('ran')", "unknown method"),
        ("Sinks(print('ran'))", "must be literal"),
        ("Mask([[0, -1e9]])", "hold 0 and 1"),
        ("Blocks([[1], [0, 1]], 2)", "equal lengths"),
        ("Window(1, 2, dilation=2, dilation=3)", "twice|repeated"),
        ("longformer(5, [])", "must be even"),
        ("sparse_transformer(4, 'other')", "'strided' or 'fixed'"),
        pytest.param(" | ".join(["Causal()"] * 300), "256 methods", id="too many"),
    ],
)
def test_parse_refuses_with_the_cause(text, message, capsys):
    with pytest.raises(ValueError, match=message):
        fv.parse(text)
    assert capsys.readouterr().out == ""
