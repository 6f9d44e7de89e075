"""Sizes that are rounded up change no result, and let batches share plans."""

from functools import partial
from itertools import islice

import numpy as np
import pytest

import specs
from engine.backends import backend
from engine.backends.cuda import GRAPHS, buckets, program
from engine.backends.cuda.lowering import TARGET
from engine.backends.cuda.residence import STATUS_BYTES
from engine.backends.reference import Interpreter, Reference
from engine.compiler.passes.verify import verify
from engine.core import graph, sizes
from engine.core.computation import Update
from engine.core.errors import BadValue
from engine.core.parameters import Variable
from engine.ops.leaves import Input, placeholder
from runner import data
from runner.model.session import Session, load_data
from runner.options import Options
from runner.training.learner import Learner
from tests.compiler.random_graphs import BATCHES, F, RandomGraph, assert_agrees
from tests.cuda.support import Compared
from tests.cuda.test_experiments import FOLDER
from tests.engine.cases import Case
from tests.engine.checks import faults
from tests.engine.table import GROUPS

ROWS, COLUMNS = sizes.symbol("rows"), sizes.symbol("columns")
X = placeholder("x", [ROWS, COLUMNS], "float64")
GARBAGE = {"f": np.nan, "i": 100, "b": True}


class Padded(Reference):
    """Runs the rewritten graph in NumPy, with every rounded size larger and garbage behind every input."""

    def prepare(self, computation):
        own = buckets.Buckets(computation.through(*TARGET.passes))
        self.rounded, roots = own.rounded, own.computation.roots()
        verify(roots, dense=True)
        inputs = {node.op.key: node for node in graph.every_node(roots) if isinstance(node.op, Input)}

        def run(feeds, exact):
            larger = {symbol: size + 3 * (symbol in own.rounded) for symbol, size in exact.items()}
            feeds, padded = feeds | own.feeds(exact), {}
            for key, node in inputs.items():
                shape = [sizes.concrete(size, larger) for size in node.shape]
                padded[key] = np.full(shape, GARBAGE[node.dtype.kind], node.dtype)
                padded[key].reshape(-1)[: feeds[key].size] = feeds[key].ravel()
            shapes = [[sizes.concrete(size, exact) for size in x.shape] for x in own.computation.outputs]
            found = Interpreter(own.computation)(feeds | padded, larger)
            return [
                x.ravel()[: np.prod(shape, dtype=int)].reshape(shape) for x, shape in zip(found, shapes, strict=True)
            ]

        return run


def test_a_bucket_holds_its_size_with_little_to_spare():
    found = [buckets.bucket(size) for size in range(1025)]
    assert found == sorted(found)
    assert all(size <= one <= max(size + 7, 1.25 * size) for size, one in enumerate(found))
    assert len(set(found)) == 28


@pytest.mark.parametrize("seed", range(200, 230))
def test_random_graphs_keep_their_values(seed):
    assert_agrees(RandomGraph(seed), Padded(), BATCHES[:2])


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_every_operator_keeps_its_values(group):
    found = []
    for case in (Case(row, "float64") for row in GROUPS[group]):
        results = Padded().compile([*case.outputs, *case.gradients], inputs=case.inputs.values())(case.feeds)
        found += [f"{case.row.expression}: {fault}" for fault in faults(case, results, "float64")]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("value", "rounded"),
    [
        (F.mean(F.tanh(X @ X.T), 0), {"rows", "columns"}),
        (F.pad(X, [[0, 0], [1, 2]]), {"rows", "columns"}),
        (F.reshape(X, [-1]), {"rows"}),
        (F.concat([X, X + 1], 1), {"rows"}),
        (X[-1], {"columns"}),
    ],
)
def test_a_size_stays_exact_where_padding_would_move_elements(value, rounded):
    feeds, padded = {"x": np.random.default_rng(0).normal(size=(5, 3))}, Padded()
    np.testing.assert_allclose(padded.compile([value])(feeds)[0], Reference().compile([value])(feeds)[0], 1e-12)
    assert set(map(str, padded.rounded)) >= rounded


def plans_of(compiled):
    (prepared,) = compiled._prepared.values()
    return [layout.bindings for layout in prepared._layouts.values() if layout.plan]


@pytest.mark.parametrize(("most", "plans"), [(program.MAX_ROUNDED, 1), (0, 3)])
def test_batches_share_a_plan_unless_they_are_large(gpu, monkeypatch, most, plans):
    monkeypatch.setattr(program, "MAX_ROUNDED", most)
    compared = Compared({"pairs": F.softmax(X @ X.T), "mean": F.mean(F.exp(X)), "columns": F.max(X, 0)})
    for shape in [(8, 7), (5, 5), (6, 8), (5, 5)]:
        compared.check({"x": np.random.default_rng(0).normal(size=shape)})
    assert len(plans_of(compared.programs[0])) == plans


def test_an_index_is_checked_against_the_exact_size(gpu):
    picked = backend("cuda").compile([X[placeholder("ids", [COLUMNS], "int32")]])
    assert picked({"x": np.eye(5, 2), "ids": [4, -5]})[0].tolist() == [[0, 0], [1, 0]]
    with pytest.raises(BadValue, match=r"index 5 .* in 0\.\.4"):
        picked({"x": np.eye(5, 2), "ids": [0, 5]})


@pytest.mark.parametrize("ids", [[], [3], [5, 0, 2]])
def test_an_update_of_some_rows_writes_no_others(gpu, ids):
    table, rows = Variable("table", (6, 2), np.dtype("float64")), placeholder("ids", [ROWS], "int32")
    backend("cuda").compile([], [Update(table, table.tensor[rows] + 1, rows)])({"ids": ids})
    assert table.numpy().tolist() == [[float(row in ids)] * 2 for row in range(6)]


def write_treebank(path, sentences):
    """Sentences of 2 to 80 words, with about 20 on average, as in the Wolof treebank."""
    random, lines = np.random.default_rng(0), []
    for length in np.clip(random.gamma(3.5, 5.7, sentences).astype(int), 2, 80):
        for at in range(length):
            word = "ab"[at % 2] * int(min(1 + random.poisson(3.2), 16))
            lines.append(f"{at + 1}\t{word}\t{word}\tX\t_\t_\t{at}\t{'dep' if at else 'root'}\t_\t_")
        lines.append("")
    path.write_text("\n".join(lines) + "\n")


@pytest.mark.slow
def test_the_parser_makes_few_plans(machine, monkeypatch, tmp_path):
    monkeypatch.setenv(GRAPHS, "0")
    write_treebank(treebank := tmp_path / "train.conllu", 1188)
    files = ["data.train=null", f"data.train={treebank}", "data.valid=null", "data.test=null", "train.select=loss"]
    spec = specs.load(FOLDER / "ud-parser.yaml", files)
    dataset = load_data(data.Encoders(spec), specs.lower(spec))
    learner = Learner(Session.build(spec, dataset.encoders, Options(device="cuda")), dataset)

    plans, shapes = [], set()

    class CountedPlan:
        """Launches nothing, since the model is too large for the stand-in."""

        def __init__(self, lowered, binder):
            plans.append(self)
            self.run = partial(binder.device.write, binder.status, np.zeros(STATUS_BYTES, np.uint8))

    monkeypatch.setattr(program, "Plan", CountedPlan)
    for batches in islice(learner.remaining(), 1200):
        learner.update(batches)
        shapes.add(batches[0].feeds["letters"].shape)
    assert len(shapes) > 100
    assert len(plans) <= 30
