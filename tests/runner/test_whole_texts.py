"""The ids of whole texts: templates, and the settings that `transformers` reads beside a tokenizer."""

import json

import numpy as np
import pytest

import specs
from runner import data
from specs.pretrained.tokenizer import load_tokenizer
from tests.runner.projects import write
from tests.runner.tiny_checkpoints import write_checkpoint


def pieces_of(folder, row, **settings):
    """The pieces of one record, and their segments."""
    x = {"type": "pieces", "tokenizer": str(folder.absolute()), "split": "none", "field": list(row)} | settings
    spec = specs.loads(json.dumps({"data": {"train": [row]}, "inputs": {"x": x}, "loss": 0}))
    feeds = data.load(spec).splits["train"].batch(np.arange(1)).feeds
    names = load_tokenizer(str(folder.absolute())).pieces
    return [names[one] for one in feeds["x"][0] if one >= 0], feeds.get("x.segments", [[]])[0]


@pytest.mark.parametrize(
    ("max_length", "expected"), [(None, "Q123456=>78"), (11, "Q123456=>78"), (8, "Q123=>78"), (4, "=>78"), (2, ">7")]
)
def test_a_prompt_that_is_cut_keeps_the_end_of_its_template(max_length, expected):
    model = write_checkpoint("model", "gpt2")
    pieces, _ = pieces_of(model, {"q": "123456", "a": "78"}, template="Q{q}=>", max_length=max_length)
    assert "".join(pieces) == expected


@pytest.mark.parametrize(
    ("case", "template", "expected"),
    [
        ("llama", "{q}=", "<s> 1 = | 2"),
        ("llama", None, "<s> 1 | <s> 2"),
        ("bert-masked", "{q}", "[CLS] a [SEP] | a [SEP]"),
    ],
)
def test_a_start_marker_does_not_come_between_a_template_and_its_answer(case, template, expected):
    row = {"q": "1", "a": "2"} if case == "llama" else {"q": "a", "a": "a"}
    pieces, segments = pieces_of(write_checkpoint("model", case), row, template=template)
    second = list(segments).index(1)
    assert " ".join([*pieces[:second], "|", *pieces[second:]]) == expected


def as_word_list(model):
    pieces = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    write(model / "vocab.txt", "\n".join(pieces))
    (model / "tokenizer.json").unlink()


ADDED = {"added_tokens_decoder": {"65": {"content": "catsat", "special": False}}}
SETTINGS = [  # the model, its files, a text, and the pieces that `transformers` gives
    ("gpt2", {"tokenizer_config.json": {"add_prefix_space": True}}, "1", "Ġ 1"),
    ("gpt2", {"tokenizer_config.json": {"add_prefix_space": False}}, "1", "1"),
    ("bert-masked", {"tokenizer_config.json": {"do_lower_case": False}}, "Cat", "[CLS] [UNK] [SEP]"),
    ("bert-masked", {"tokenizer_config.json": {"do_lower_case": True}}, "Cat", "[CLS] cat [SEP]"),
    ("bert-masked", {"tokenizer_config.json": {"strip_accents": False}}, "cät", "[CLS] [UNK] [SEP]"),
    ("bert-masked", {"tokenizer_config.json": {"tokenize_chinese_chars": False}}, "日本", "[CLS] [UNK] [SEP]"),
    ("word list", {"added_tokens.json": {"catsat": 65}}, "a catsat", "[CLS] a catsat [SEP]"),
    ("word list", {"tokenizer_config.json": ADDED}, "a catsat", "[CLS] a catsat [SEP]"),
]


def with_files(case, files):
    model = write_checkpoint("model", "bert-masked" if case == "word list" else case)
    if case == "word list":
        as_word_list(model)
    for name, contents in files.items():
        write(model / name, json.dumps(contents))
    return model


@pytest.mark.parametrize(("case", "files", "text", "expected"), SETTINGS)
def test_the_files_beside_a_tokenizer_count(case, files, text, expected):
    assert pieces_of(with_files(case, files), {"q": text})[0] == expected.split()


@pytest.mark.peers
@pytest.mark.parametrize(("case", "files", "text", "expected"), SETTINGS)
def test_transformers_gives_those_pieces(case, files, text, expected):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(with_files(case, files))
    assert tokenizer.convert_ids_to_tokens(tokenizer(text)["input_ids"]) == expected.split()
