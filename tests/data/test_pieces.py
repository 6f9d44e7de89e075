"""Pairs, whole texts, `eos`, `max_length` and `template` of the input type `pieces`, against `tokenizers` itself."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

import specs
from runner import data
from runner.data.encoders.base import Unpad
from tests.runner.tiny_checkpoints import CONFIGS, write_settings

WORDS = ["the", "cat", "The", "sat.", "\n", " ", "café", "cafe\u0301", "</s>", "[SEP]", "[1,", "\t"]


def loaded(folder, rows, options, graph=""):
    text = f"""\
data: {{train: {json.dumps(rows, ensure_ascii=False)}}}
inputs:
  x: {{type: pieces, tokenizer: "{folder}", {options}}}
loss: {graph or "sum(x)"}
"""
    spec = specs.loads(text)
    specs.lower(spec)
    dataset = data.load(spec)
    return dataset, dataset.splits["train"].batch(np.arange(len(rows))).feeds


def rows_of(feeds, name="x"):
    return [row[:length].tolist() for row, length in zip(feeds[name], feeds["piece.lengths"], strict=True)]


@pytest.mark.parametrize("case", ["bert-piece", "roberta-piece", "gpt2", "llama"])
@pytest.mark.parametrize(("fields", "max_length"), [("a", None), ("a", 9), ("ab", None), ("ab", 13), ("ab", 14)])
def test_whole_texts_get_the_librarys_own_ids(tmp_path, case, fields, max_length):
    random, folder = np.random.default_rng(0), write_settings(tmp_path, CONFIGS[case])
    rows = [{key: "a " + " ".join(random.choice(WORDS, random.integers(7))) for key in fields} for _ in range(30)]
    options = f"field: [{', '.join(fields)}], split: none, max_length: {json.dumps(max_length)}"
    dataset, feeds = loaded(folder, rows, options)
    peer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    peer.no_padding()
    peer.enable_truncation(max_length or 1000)
    encodings = [peer.encode(*row.values()) for row in rows]
    assert rows_of(feeds) == [one.ids for one in encodings]
    assert any("cuts `x` short" in one.message for one in dataset.warnings) == bool(max_length)
    if fields == "ab" and case == "roberta-piece":  # its tokenizer has no token types
        starts = [one.sequence_ids.index(1) for one in encodings]
        assert [row.index(1) for row in rows_of(feeds, "x.segments")] == starts
    elif fields == "ab":
        assert rows_of(feeds, "x.segments") == [one.type_ids for one in encodings]


def test_the_words_of_a_pair_follow_each_other_and_are_cut_with_their_pieces(tmp_path):
    folder, rows = write_settings(tmp_path, CONFIGS["bert-piece"]), [{"a": "cats sat", "b": "the cats sat"}]
    _, feeds = loaded(folder, rows, "field: [a, b]")
    assert (feeds["x.offsets"].tolist(), feeds["x.lens"].tolist()) == ([[1, 3, 5, 6, 8]], [[2, 1, 1, 2, 1]])
    _, feeds = loaded(folder, rows, "field: [a, b], max_length: 7")
    assert (feeds["x.offsets"].tolist(), feeds["x.lens"].tolist()) == ([[1, 4, 5]], [[2, 1, 1]])
    assert feeds["x.segments"].tolist() == [[0, 0, 0, 0, 1, 1, 1]]


def test_a_template_the_end_piece_and_text_that_comes_back(tmp_path):
    folder = write_settings(tmp_path, CONFIGS["llama"])
    rows = [{"q": "the {c}", "more": [{"c": "cat", "a": " sat\n"}]}]
    options = 'field: [q, more.0.a], split: none, eos: true, template: "{q}:{more.0.c}</s>"'
    dataset, feeds = loaded(folder, rows, options, 'sum(x == "</s>") + sum(x.segments)')
    peer, encoder = Tokenizer.from_file(str(folder / "tokenizer.json")), dataset.encoders.inputs["x"]
    answer = peer.encode(
        " sat\n", add_special_tokens=False
    ).ids  # it continues the template, with no second start marker
    assert rows_of(feeds) == [[*peer.encode("the {c}:cat</s>").ids, *answer, 2]]
    assert encoder.prompt_ids("the") == peer.encode("the:</s>").ids
    assert encoder.decode(feeds["x"], Unpad({})) == {"more.0.a": ["the {c}:cat sat\n"]}
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<pad>"}}')
    assert rows_of(loaded(folder, rows, options + ", max_length: 5")[1])[0][-1] == 1


def test_an_empty_text_of_a_pair_is_reported_though_a_template_surrounds_it(tmp_path):
    rows = [{"q": None, "a": "a"}, {"q": "a", "a": "a"}]
    dataset, _ = loaded(write_settings(tmp_path, CONFIGS["gpt2"]), rows, 'field: [q, a], split: none, template: "{q}:"')
    assert ["`q` is empty in 1" in one.message for one in dataset.warnings] == [True]


@pytest.mark.parametrize(
    ("options", "graph", "said"),
    [
        ("field: [a, b, c]", "", "one text or a pair"),
        ("field: [a, b], max_length: 4", "", "at least 5"),
        ("field: a, eos: true", "", "names no end token"),
        ("field: a, split: none", "sum(x.lens)", "has no words"),
        ("field: a, split: none", "sum(pool_pieces(one_hot(x, 2), x))", "has no words"),
        ('field: a, template: "{a}"', "", "needs `split: none`"),
        ('field: a, split: none, template: "{b}"', "", "must hold {a}"),
        ('field: a, split: none, template: "{a} {d}"', "", "`d`"),
        ("field: c, split: none", "", "needs a single value"),
    ],
)
def test_refusals(tmp_path, options, graph, said):
    with pytest.raises(specs.SpecError) as caught:
        loaded(write_settings(tmp_path, CONFIGS["bert-piece"]), [{"a": "a", "b": "b", "c": ["c"]}], options, graph)
    assert said in str(caught.value)
