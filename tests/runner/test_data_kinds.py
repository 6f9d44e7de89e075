"""Runs of rows and label sets, from the spec to the predictions."""

import csv
from pathlib import Path

import numpy as np
import pytest

FORECAST = """
data: {train: t.csv, valid: 0.2, window: 4, group: shop}
inputs: {sales: number}
graph:
  guess: linear(sales[:, :-1], size=1)
loss: mse(guess, sales[:, -1])
outputs: {sales: guess}
train: {epochs: 60, lr: 0.3, schedule: cosine}
"""
VISITS = """
data: {train: t.csv, group: shop}
inputs: {x: {type: features, field: [sales]}, tags: multi_label}
graph:
  scores: linear(lstm(x, size=4), size=tags.vocab_size)
loss: binary_cross_entropy_with_logits(scores, tags)
metrics: {f1: "f1(scores, tags)"}
outputs: {tags: scores}
train: {epochs: 12, lr: 0.3}
"""


def prepare(spec, rows):
    Path("spec.yaml").write_text(spec)
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows([("shop", "sales", "tags"), *rows])


def test_a_forecast_fills_the_rows_that_have_a_past(runner):
    rows = [(shop, 50 + 10 * np.sin(day + shop), "") for day in range(30) for shop in range(2)]
    prepare(FORECAST, rows)
    assert runner("check", "spec.yaml", "--json").json["inputs"]["sales"]["shape"] == ["batch", 4]
    runner("train", "spec.yaml", "--out", "run")
    found = [row["sales"] for row in csv.DictReader(runner("predict", "run", "t.csv").out.splitlines())]
    assert found[:6] == [""] * 6
    np.testing.assert_allclose(list(map(float, found[6:])), [row[1] for row in rows[6:]], atol=0.1)


def test_each_row_of_a_group_gets_its_labels(runner):
    rows = [(row % 5, sales, ["", "big,good"][sales]) for row, sales in enumerate([0, 1, 1, 0, 0, 0, 1] * 2)]
    prepare(VISITS, rows)
    assert runner("gradcheck", "spec.yaml", "--synthetic", "--json").json["passed"]
    runner("train", "spec.yaml", "--out", "run")
    assert runner("evaluate", "run", "t.csv", "--json").json["f1"] == 1
    assert runner("predict", "run", "t.csv").out == Path("t.csv").read_bytes().decode()


@pytest.mark.parametrize("command", [["train"], ["gradcheck"], ["export", "--untrained", "-o", "m.h5"]])
def test_a_spec_without_data_is_told_so(runner, command):
    Path("spec.yaml").write_text("inputs: {x: number}\nparameters: {w: {shape: [1]}}\nloss: sum(w * x)\n")
    assert "spec.yaml:1:1: error: the spec has no `data` section" in runner(*command, "spec.yaml", status=2).err
    assert runner("gradcheck", "spec.yaml", "--synthetic", "--json").json["passed"]


@pytest.mark.parametrize("runs", ["group: shop", "window: 2"])
def test_each_row_may_hold_words(runner, runs):
    spec = f"""
    data: {{train: t.csv, {runs}}}
    inputs: {{tags: tokens, sales: number(standardize=false)}}
    lookups: {{table: {{rows: tags.vocab_size, shape: [2]}}}}
    loss: mse(linear(sum(table[tags], axis=2), size=1), sales)
    outputs: {{tags: tags, sales: "sum(tags * 0 + 1.0, axis=2)"}}
    """
    texts = ["a b c", "b", "", "c a", "a a a b"]
    prepare(spec, [(row % 2, 9, text) for row, text in enumerate(texts)])
    assert runner("gradcheck", "spec.yaml", "--synthetic", "--json").json["passed"]
    runner("train", "spec.yaml", "--out", "run")
    found = csv.DictReader(runner("predict", "run", "t.csv").out.splitlines())
    assert [(row["tags"], float(row["sales"])) for row in found] == [(text, len(text.split())) for text in texts]


@pytest.mark.parametrize("id", [3, -2, 2**32])
def test_an_id_outside_its_table_is_refused(runner, id):
    Path("spec.yaml").write_text(
        "data: {train: [{i: 0}, {i: 2}]}\ninputs: {i: int}\nlookups: {table: {rows: 3, shape: [2]}}\n"
        "loss: sum(table[i])\noutputs: {row: 'table[i]'}"
    )
    Path("t.csv").write_text(f"i\n1\n{id}\n")
    runner("train", "spec.yaml")
    for command in ("evaluate", "predict"):
        result = runner(command, "spec.yaml", "t.csv", status=2)
        assert (result.out, f" {id}" in result.err.partition("error:")[2]) == ("", True)
