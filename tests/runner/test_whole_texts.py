"""The ids of whole texts: templates, and the settings that `transformers` reads beside a tokenizer."""

import json

import numpy as np
import pytest

import specs
from runner import data
from specs.pretrained.tokenizer import load_tokenizer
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
