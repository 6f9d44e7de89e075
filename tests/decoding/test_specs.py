"""`decode` in specs: training, predicting, and the errors that name a line."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

import runner as api

WORDS = ["ab", "ba", "abc", "cab", "c", "bca", "cc", "acb"]
SPEC = """\
data: {train: words.csv, valid: words.csv}
inputs:
  source: {type: tokens, split: char}
  target: {type: tokens, split: char, bos: true, eos: true}
lookups:
  read: {rows: source.vocab_size, shape: [8]}
  written: {rows: target.vocab_size, shape: [8]}
  places: {rows: 8, shape: [8]}
graph:
  memory: gru(read[source], size=8, bidirectional=true)
  previous: target[:, :-1]
  x: written[previous] + places[positions(previous)]
  h: gru(x, size=16, initial=mean(memory, axis=1))
  scores: linear(dropout(concat([h, attention(h, memory=memory)], axis=-1), p=0.05), size=target.vocab_size)
  best: decode(scores, previous, start="<bos>", until="<eos>", steps=6, beam=2)
loss: cross_entropy(scores, target[:, 1:])
metrics:
  exact: exact_match(best, target[:, 1:])
  ended: mean(best[:, -1] == "<eos>")
  accuracy: accuracy(scores, target[:, 1:])
outputs: {target: best}
train: {steps: 2, batch: 8, lr: 0.03, evaluate_every: 50}
"""


@pytest.fixture(autouse=True)
def _files(_in_a_fresh_folder):
    Path("words.csv").write_text("source,target\n" + "".join(f"{word},{word[::-1].upper()}\n" for word in WORDS))
    Path("spec.yaml").write_text(SPEC)


def edited(old, new):
    """The spec with a change, and the number of that line."""
    assert old in SPEC
    Path("edited.yaml").write_text(SPEC.replace(old, new))
    return "edited.yaml", SPEC[: SPEC.index(old)].count("\n") + 1


def test_a_model_learns_to_reverse_words_and_predicts_without_their_targets(runner):
    summary = runner("train", "spec.yaml", "--set", "train.steps=70", "--out", "run", "--json").json
    assert summary["valid"]["exact"] == summary["valid"]["ended"] == 1
    assert list(summary["train"]) == ["loss", "accuracy"]
    Path("new.csv").write_text("source\n" + "\n".join(WORDS))
    rows = csv.DictReader(io.StringIO(runner("predict", "run", "new.csv").out))
    assert [row["target"] for row in rows] == [word[::-1].upper() for word in WORDS]

    prompted = 'decode(scores, previous, start=["<bos>", "C"], until="<eos>", steps=6)'
    model = api.load("run", overrides={"graph.best": prompted}, device="reference")
    assert model.predict([{"source": "abc"}, {"source": "cc"}]) == [{"target": "BA"}, {"target": "C"}]


def test_onnx_refuses_it_by_name_and_line(runner):
    said = runner("export", "spec.yaml", "--untrained", "-o", "model.onnx", status=2).err
    assert "spec.yaml:15:9: error: `decode` has no counterpart in ONNX" in said


def test_train_metrics_chooses_what_training_batches_measure_and_a_run_resumes(runner):
    options = "spec.yaml", "--set", "train.metrics=[exact]", "--set", "train.evaluate_every=2", "--json"
    whole = runner("train", *options, "--set", "train.steps=4", "--out", "whole").json
    assert list(whole["train"]) == ["loss", "exact"]
    assert list(whole["valid"]) == ["loss", "exact", "ended", "accuracy"]
    runner("train", *options, "--out", "parts")
    parts = runner("train", *options, "--set", "train.steps=4", "--out", "parts", "--resume").json
    assert (parts["train"], parts["valid"]) == (whole["train"], whole["valid"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.metrics=[exakt]"], "there is no metric `exakt`"),
        (["train.select=exact", "data.valid=null"], "list it under train.metrics"),
    ],
)
def test_faults_of_train_metrics(runner, settings, message):
    assert message in runner("check", "spec.yaml", *(x for one in settings for x in ("--set", one)), status=2).err


def test_a_loss_may_use_what_was_decoded(runner):
    """As self-critical training does. The gradient check holds the choices fixed."""
    sampled = 'decode(scores, previous, "<bos>", 3, temperature=1.0)'
    loss = f"loss=cross_entropy(scores, target[:, 1:]) * (1 + mean({sampled}))"
    runner("gradcheck", "spec.yaml", "--set", loss)
    runner("train", "spec.yaml", "--set", loss)


def test_an_example_is_sampled_alike_in_any_batch(runner):
    spec, _ = edited("beam=2", "temperature=2.0")
    runner("train", spec, "--out", "run")
    found = [runner("predict", "run", "words.csv", "--set", f"train.batch={size}").out for size in (8, 3)]
    assert found[0] == found[1]
    assert len({row["target"] for row in csv.DictReader(io.StringIO(found[0]))}) > 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gru(x, size=16, initial=mean(memory, axis=1))", "gru(x, size=8, bidirectional=true)", "forwards only"),
        ("gru(x, size=16, initial=mean(memory, axis=1))", "linear(attention(x), size=16)", "give it causal=true"),
        ("gru(x, size=16, initial=mean(memory, axis=1))", "seq_conv(x, size=16, kernel=3)", "give it causal=true"),
        ("places[positions(previous)]", "max(written[previous], axis=1)[:, None]", "`max` lets a position see a later"),
        ("places[positions(previous)]", "written[target[:, 1:]]", "not through decode's `tokens`"),
        ("steps=6", "steps=9", "the table of positions in `x` has 8"),
        ('start="<bos>"', 'start="<bso>"', 'has no "<bso>"'),
        ('start="<bos>"', "start=40", "outside the model's vocabulary"),
        ('until="<eos>"', "until=40", "never choose the id 40"),
    ],
)
def test_mistakes_are_shown_at_their_line(runner, old, new, message):
    spec, line = edited(old, new)
    said = runner("train", spec, status=2).err
    assert message in said
    assert f"{spec}:{line}:" in said


@pytest.mark.parametrize(
    "setting",
    [
        "metrics.x=bleu(best, source)",
        "metrics.x=exact_match(best, source)",
        "metrics.x=mean(best[:, 0] == source[:, 0])",
        "metrics.x=error_rate(ctc_decode(scores), source)",
        "outputs.source=best",
    ],
)
def test_decoded_ids_are_not_read_in_another_vocabulary(runner, setting):
    assert "their vocabularies differ" in runner("train", "spec.yaml", "--set", setting, status=2).err
    runner("export", "spec.yaml", "--untrained", "-o", "x.h5", "--set", setting, "--set", "inputs.source.vocab=target")


def test_a_metric_of_text_refuses_swapped_arguments(runner):
    said = runner("check", "spec.yaml", "--set", "metrics.x=bleu(target, best)", status=2).err
    assert "bleu takes the decoded ids first" in said


def test_check_needs_no_data_to_refuse_a_model_or_to_name_what_is_recomputed(runner):
    Path("words.csv").unlink()
    assert runner("check", "spec.yaml", "--json").json["recomputed"] == []
    spec, line = edited("gru(x, size=16, initial=mean(memory, axis=1))", "linear(attention(x), size=16)")
    assert f"{spec}:{line}:" in runner("check", spec, status=2).err
    spec, line = edited("gru(x, size=16, initial=mean(memory, axis=1))", "linear(x * x[:, 0][:, None], size=16)")
    (found,) = runner("check", spec, "--json").json["recomputed"]
    assert found.startswith(f"best: {spec}:{line}:")
    assert "recomputed on the prefix" in runner("check", spec).out


def test_running_past_the_table_of_positions_is_an_error_when_steps_differ(runner):
    spec, _ = edited('until="<eos>", steps=6', "steps=source.shape[1] + 6")
    said = runner("train", spec, status=2).err
    assert "decode has run past the 8 positions that this table has" in said
    assert f"{spec}:12:" in said


def test_batch_norm_is_causal_outside_training(runner):
    runner("train", edited("gru(x, ", "gru(batch_norm(x), ")[0])


def test_a_block_may_still_be_called_decode(runner):
    block = "blocks={decode: {args: [x], returns: 'argmax(x, axis=-1)'}}"
    runner("check", "spec.yaml", "--set", block, "--set", "graph.best=decode(scores)")


@pytest.mark.parametrize(("steps", "counts"), [("5 - N", [4, 2, 3]), ("N % 3", [1, 0, 2]), ("6 // N", [6, 2, 3])])
def test_a_scan_may_take_fewer_steps_for_a_longer_example(runner, steps, counts):
    steps = steps.replace("N", "source.shape[1]")
    scan = f"graph.count={{type: scan, steps: '{steps}', state: {{n: 0}}, next: {{n: n + 1}}, returns: n}}"
    runner("export", "spec.yaml", "--untrained", "-o", "model.h5", "--set", scan, "--set", "outputs.count=count")
    found = api.load("model.h5", overrides={"outputs.target": None}).predict(
        [{"source": x} for x in ("a", "abc", "ab")]
    )
    assert [one["count"] for one in found] == [list(range(count)) for count in counts]


TAGGER = """\
data: {train: tagged.jsonl}
inputs: {words: tokens, tags: {type: tags, classes: ['0', '1', '2']}}
lookups:
  table: {rows: words.vocab_size, shape: [6], init: normal(std=1)}
  seen: {rows: tags.vocab_size, shape: [6], init: normal(std=2)}
graph:
  previous: concat([tags[:, :1] * 0, tags[:, :-1]], axis=1)
  context: gru(table[words], size=3, bidirectional=true)
  scores: linear(HISTORY * context, size=tags.vocab_size, init=normal(std=1))
  best: decode(scores, previous, start=0, steps=words.shape[1])
loss: cross_entropy(scores, tags)
outputs: {best: best + 0, forced: "argmax(scores, axis=-1)"}
"""


@pytest.mark.parametrize("history", ["gru(seen[previous], size=6)", "seen[previous] * seen[previous][:, :1]"])
def test_a_tagger_reads_its_words_along_the_axis_that_it_decodes(runner, history):
    """Fed the tags that it decoded, the teacher-forced model chooses them again."""
    random = np.random.default_rng(0)
    records = [
        {"words": random.choice([*"abcd"], n).tolist(), "tags": ["0", "1", "2", "0", "1"][:n]} for n in (5, 1, 3)
    ]
    Path("tagged.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("tagger.yaml").write_text(TAGGER.replace("HISTORY", history))
    runner("export", "tagger.yaml", "--untrained", "-o", "tagger.h5")
    model = api.load("tagger.h5", device="reference")
    found = [one["best"] for one in model.predict(records)]
    assert list(map(len, found)) == [5, 1, 3]
    assert len(set(found[0])) > 1
    again = model.predict([one | {"tags": list(map(str, tags))} for one, tags in zip(records, found, strict=True)])
    assert [one["forced"] for one in again] == found
