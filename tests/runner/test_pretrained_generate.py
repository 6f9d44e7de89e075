"""`generate` and `decode` on pretrained decoders, against running the whole text again for each piece."""

import json
from pathlib import Path

import numpy as np
import pytest

from engine.decoding.model import TeacherForced
from engine.decoding.plan import Plan
from engine.decoding.stepping import Steps
from runner.inference.generate import Generator, Query
from runner.inference.language_models import LanguageModel
from runner.model.session import load_model
from runner.options import Options
from tests.runner.projects import sets, write
from tests.runner.tiny_checkpoints import write_checkpoint

SPEC = """\
data: {train: rows.jsonl}
inputs:
  text: {type: pieces, field: q, tokenizer: ./model, split: none}
graph:
  scores: pretrained(text, "./model", head=true)
loss: cross_entropy(scores[:, :-1], text[:, 1:])
outputs: {text: scores}
"""


def exported(runner, case, **config):
    write_checkpoint("model", case, **config)
    write("rows.jsonl", '{"q": "the cat", "a": "sat"}\n{"q": "a", "a": "the"}\n')
    runner("export", write("s.yaml", SPEC), "--untrained", "-o", "m.h5")
    return load_model(Path("m.h5"), Options(device="reference"))


def greedy(session, ids, count, window=None):
    program = session.backend.compile([session.model.evaluation.entries["scores"].value])
    for _ in range(count):
        seen = ids[-window:] if window else ids
        (scores,) = program({"text": np.array([seen], np.int32), "piece.lengths": np.array([len(seen)], np.int32)})
        ids = [*ids, int(scores[0, -1].argmax())]
    return ids


@pytest.mark.parametrize(("case", "window"), [("gpt2", 32), ("llama-3", None)])
def test_greedy_text_comes_from_the_cache_and_goes_past_the_positions(runner, case, window):
    session = exported(runner, case, eos_token_id=None)
    model, tokenizer = LanguageModel.of(session), session.encoders.inputs["text"].tokenizer
    assert isinstance(Plan.of(TeacherForced(model.scores, model.tokens)).form, Steps)
    prompt = "the cat sat " * 6
    expected = greedy(session, [*tokenizer.markers.opening, *tokenizer.whole(prompt)], 16, window)
    assert len(expected) > 32
    assert Generator(session)(Query(prompt, 16, temperature=0)) == tokenizer.decode(expected)
    assert Generator(session)(Query("", 3, temperature=0)) == tokenizer.decode(greedy(session, [0], 3)).lstrip(" ")


def test_generation_stops_at_the_end_tokens_of_the_generation_config(runner):
    session = exported(runner, "gpt2", eos_token_id=None)
    query = Query("the cat", 2, temperature=0)
    assert Generator(session)(query) != "the cat"
    *_, first = greedy(session, session.encoders.inputs["text"].tokenizer.whole("the cat"), 1)
    write("model/generation_config.json", json.dumps({"eos_token_id": [2, first]}))
    assert Generator(exported(runner, "gpt2"))(query) == "the cat"


@pytest.mark.slow
def test_answers_that_adapters_learnt_are_generated_and_predicted(runner):
    changes = sets(
        'inputs.text={type: pieces, field: [q, a], tokenizer: ./model, split: none, eos: true, template: "{q}="}',
        'inputs.prompt={type: pieces, field: q, tokenizer: ./model, split: none, template: "{q}="}',
        "graph.previous=text[:, :-1]",
        'graph.scores=pretrained(text, "./model", head=true, lora=8, lora_targets=["*"], ids=previous, dropout=0)',
        "loss=cross_entropy(scores, where(text.segments == 1, text, -1)[:, 1:])",
        'outputs.text=decode(scores, previous, start=prompt, until="</s>", steps=9, beam=2)',
        "train={epochs: 80, lr: 0.03, groups: {scores/wte: {frozen: false}}}",
    )
    write_checkpoint("model", "gpt2")
    write("rows.jsonl", '{"q": "the cat", "a": " sat"}\n{"q": "a", "a": " the cat"}\n')
    runner("train", write("s.yaml", SPEC), "--out", "run", "--device", "reference", *changes)
    assert (
        runner("generate", "run", "--prompt", "a", "--temperature", "0", "--json", "--device", "reference").json["text"]
        == "a\n the cat"
    )
    lines = runner("predict", "run", write("new.jsonl", '{"q": "a"}\n{"q": "the cat"}\n')).out.splitlines()
    assert [json.loads(line)["a"] for line in lines] == [" the cat", " sat"]
