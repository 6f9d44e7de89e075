"""Which rows and which class a run's figures and predictions are about."""

import json
import math
from pathlib import Path

import pytest

import runner
from runner.onnx.metadata import _meaning
from tests.runner.projects import contents, log, sets
from tests.runner.tiny_models import write_model

SPEC = """\
data: {train: d.csv, VALID}
inputs: {x: {type: number, standardize: false}, y: TYPE}
parameters: {w: {shape: [], init: ones}}
"""
PLAIN = "{type: number, standardize: false}"


def trained(kind, rest, train, valid=None):
    for name, rows in ("d.csv", train), ("v.csv", valid or []):
        Path(name).write_text("\n".join(["x,y", *rows, ""]))
    Path("s.yaml").write_text(SPEC.replace("TYPE", kind).replace("VALID", "valid: v.csv" * bool(valid)) + rest)
    return runner.train("s.yaml", out="run", device="reference")


def test_predictions_follow_the_class_that_the_loss_names():
    rest = """\
loss: binary_cross_entropy_with_logits(x * w, y == "fraud")
metrics: {auc: 'auc(x * w, y, positive="fraud")'}
outputs: {y: "(x * w)[:, None]"}
train: {steps: 1}
"""
    model = trained("label", rest, rows := ["2,fraud", "-1,ok", "1,fraud", "-3,ok"], rows)
    assert model.summary["valid"]["auc"] == 1
    assert [one["y"] for one in model.predict([{"x": 2}, {"x": -2}])] == ["fraud", "ok"]
    assert _meaning(model._session.model.evaluation.outputs["y"]) == {"predicts": "y", "positive": 0}


@pytest.mark.parametrize(
    ("select", "valid"), [("none", ["1,2"]), ("none", None), ("loss", ["1,", "2,"]), ("error", ["1,", "2,"])]
)
def test_a_figure_without_rows_neither_selects_nor_stops(select, valid, capfd):
    rest = f"""\
loss: mse(x * w, y)
metrics: {{error: "mae(x * w, y)", none: "mae(x * w, where(x > 9, y, .nan))"}}
train: {{epochs: 5, lr: 0.01, patience: 1, select: {select}}}
"""
    model = trained(PLAIN, rest, ["1,2", "2,4"], valid)
    assert "no row of" in capfd.readouterr().err
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 5
    assert model._session.position.step == 5
    with pytest.warns(Warning, match="no row of"):
        assert math.isnan(model.evaluate([{"x": 1, "y": 2}])["none"])


def test_a_training_metric_has_no_value_over_steps_without_targets(runner):
    Path("d.csv").write_text("x,y\n1,\n2,\n3,5\n4,\n5,\n6,\n")
    rest = """\
loss: mse(x * w, y)
metrics: {error: "mae(x * w, y)"}
train: {steps: 6, batch: 1, lr: 1e-9, shuffle: false, evaluate_every: 2}
"""
    Path("s.yaml").write_text(SPEC.replace("TYPE", PLAIN).replace("VALID", "") + rest)
    runner("train", "s.yaml", "--out", "whole")
    assert {line["step"]: line["error"] for line in log("whole")} == {1: None, 2: None, 4: 2, 6: None}
    for steps in 3, 5, 6:
        runner("train", "s.yaml", "--out", "resumed", "--resume", *sets(f"train.steps={steps}"))
    assert contents("resumed") == contents("whole")


def test_a_set_with_an_unseen_label_is_no_exact_match():
    rest = """\
graph: {s: "stack([x, -x], axis=-1) * w"}
loss: binary_cross_entropy_with_logits(s, y)
metrics: {exact: "exact_match(s, y)"}
train: {steps: 1}
"""
    model = trained("multi_label", rest, ["1,a", "-1,b"], ["1,a", "-1,b", '1,"a,new"', "1,b"])
    assert model.summary["valid"]["exact"] == 0.5


def test_a_tokenizers_unknown_piece_is_never_right():
    write_model("model")
    Path("s.yaml").write_text("""\
data: {train: [{words: [the, "?"]}]}
inputs: {words: {type: pieces, tokenizer: ./model}}
parameters: {w: {shape: []}}
loss: w * mean(words)
metrics: {right: "accuracy(words, words)"}
train: {steps: 1}
""")
    assert runner.train("s.yaml", out="run", device="reference").summary["train"]["right"] == 0.75  # with two markers
