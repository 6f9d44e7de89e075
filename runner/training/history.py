"""A run's history: running training metrics, the score of each evaluation, and the best weights."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np

from engine.core import graph as graphs
from engine.core.errors import EngineError
from engine.core.tensor import Array, Tensor
from engine.ops.leaves import Constant, Input
from engine.training.reductions import MetricAccumulator
from engine.training.step import StepResult
from runner.data import Batch
from runner.files.model import add_prefix, require_array, strip_prefix
from runner.inference.evaluate import MetricValues, with_total_loss
from runner.model.session import Session
from specs.lowering.model import Graph


def _digest(statistics: Sequence[Tensor]) -> Array:
    """Hashes the graph that computes these values, and their order, into 32 bytes."""
    numbers = {node: number for number, node in enumerate(graphs.every_node(statistics))}
    lines = [str([numbers[node] for node in statistics])]
    for node in numbers:
        operation = node.op if isinstance(node.op, Constant | Input) else node.op.name
        operands = [numbers[operand] for operand in graphs.operands_and_inner(node)]
        lines.append(f"{operation} {operands} {node.dtype} {[int(x) for x in node.shape if isinstance(x, int)]}")
    return np.frombuffer(hashlib.sha256("\n".join(lines).encode()).digest(), np.uint8)


class RunningMetrics:
    """Accumulates the training metrics of consecutive steps, each measured just before its update."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.pool = MetricAccumulator(list(graph.metrics.values()))
        self._counts = {name: graph.counts[name] for name in graph.metrics if name in graph.counts}
        self._counted = list(dict.fromkeys(x for own in self._counts.values() for x in own))
        self.watch = [*self.pool.statistics, *self._counted]  # what a step must evaluate
        self.reset()

    def reset(self) -> None:
        # Updates, gradient norms, clipped updates, examples, then each loss term weighted by examples.
        self._sums = [0.0] * (4 + len(self._graph.losses))
        self.pool.reset()
        self._has_totals = False
        self._empty = set(self._counts)  # the metrics in which no target has taken part

    @property
    def updates(self) -> int:
        return int(self._sums[0])

    def add(self, result: StepResult, batches: Sequence[Batch]) -> None:
        examples = sum(batch.examples for batch in batches)
        parts = (1, result.norm, result.clipped, examples, *(term * examples for term in result.terms.values()))
        self._sums = [total + part for total, part in zip(self._sums, parts, strict=True)]
        if self._graph.metrics:
            for values, batch in zip(result.watched, batches, strict=True):
                rest = iter(values)
                self.pool.add(list(islice(rest, len(self.pool.statistics))), batch.examples)
                counts = dict(zip(self._counted, rest, strict=True))
                self._empty = {name for name in self._empty if not any(counts[x] for x in self._counts[name])}
            self._has_totals = True

    def metrics(self) -> MetricValues:
        examples, *terms = self._sums[3:]
        values = map(float, self.pool.result() if self._has_totals else [math.nan] * len(self._graph.metrics))
        metrics = dict(zip(self._graph.metrics, values, strict=True)) | dict.fromkeys(self._empty, math.nan)
        losses = {name: total / examples for name, total in zip(self._graph.losses, terms, strict=True)}
        return with_total_loss(losses, metrics)

    def gradient_stats(self) -> MetricValues:
        updates, norms, clipped = self._sums[:3]
        return {"gradient_norm": norms / updates, "clipped": clipped / updates}

    def state(self) -> dict[str, Array]:
        empty = np.array([name in self._empty for name in self._graph.metrics], np.int8)
        return {"sums": np.array(self._sums), **({"empty": empty} if self._empty else {}), **self.pool.state()}

    def restore(self, state: Mapping[str, Array], with_totals: bool) -> None:
        self._sums = require_array(state, "sums", len(self._sums)).tolist()
        updates, _, _, examples = self._sums[:4]
        if not (updates == examples == 0 or (1 <= updates <= examples < math.inf)):
            raise EngineError(f"its running totals count {examples:g} examples in {updates:g} updates")
        if with_totals:
            self.pool.restore(state)
            self._has_totals = bool(state["examples"])
            flags = require_array(state, "empty", len(self._graph.metrics)) if "empty" in state else ()
            if self._has_totals:
                self._empty &= set(compress(self._graph.metrics, flags))


@dataclass(frozen=True)
class Best:
    step: int
    metrics: MetricValues  # on the validation split
    weights: Mapping[str, Array]  # with the running statistics


class History:
    def __init__(self, session: Session) -> None:
        self._session = session
        graph, measured = session.model.training, session.model.evaluation.metrics
        self._names = list(with_total_loss(dict.fromkeys(graph.losses, 0.0), dict.fromkeys(measured, 0.0)))
        self._names += [f"{one}/{name}" for one in session.spec.data.scored_sources("valid") for name in self._names]
        self.recent = RunningMetrics(graph)  # since the last line of the log
        self.period = RunningMetrics(graph)  # since the last evaluation
        self._layout = _digest(self.period.pool.statistics)
        self.selected: list[float] = []  # the selected metric at each evaluation, signed so that lower is better
        self._losses: list[float] = []  # at each evaluation before that metric first had a value
        self.bad_evaluations = 0  # evaluations since the last improvement
        self.best: Best | None = None
        self._lowest = math.inf, math.inf

    @property
    def follows_loss(self) -> bool:
        """Whether the selected metric has had no value yet, as `auc` has none on a split of one class."""
        return len(self._losses) == len(self.selected)

    @property
    def scores(self) -> list[float]:
        """What the evaluations so far are compared by. Lower is better."""
        return self._losses if self.follows_loss else self.selected

    def score(self, found: MetricValues) -> bool:
        """Records an evaluation, and returns whether it is the best so far."""
        value = found[self._session.spec.train.select.metric]
        signed = -value if self._session.model.goal == "max" else value
        return self._record(math.inf if math.isnan(value) else signed, found["loss"])

    def _record(self, selected: float, loss: float) -> bool:
        score = selected, loss if selected == math.inf else 0.0
        improved = not self.selected or score < self._lowest
        if self.follows_loss and selected == math.inf:
            self._losses.append(loss)
        self.selected.append(selected)
        self._lowest, self.bad_evaluations = (score, 0) if improved else (self._lowest, self.bad_evaluations + 1)
        return improved

    def state(self, step: int) -> dict[str, Array]:
        state = {"scores": np.array(self.selected, np.float64), "layout": self._layout}
        state |= {"losses": np.array(self._losses)} if self._losses else {}
        state |= add_prefix("recent", self.recent.state()) | add_prefix("period", self.period.state())
        if best := self.best:
            state |= {"best/step": np.asarray(best.step), "best/figures": np.array(list(best.metrics.values()))}
            if best.step != step:  # or else the checkpoint's own parameters are the best
                frozen = self._session.frozen
                state |= add_prefix("best/parameters", {x: one for x, one in best.weights.items() if x not in frozen})
        return state

    def restore(self, state: Mapping[str, Array], step: int, weights: Mapping[str, Array]) -> bool:
        """Restores a `state`, and returns whether all of it could be used.

        The metrics' totals mean something only to the graph that made them, which another version may build otherwise.
        """
        fits = np.array_equal(state.get("layout", ()), self._layout)
        losses = iter(require_array(state, "losses", None).tolist() if "losses" in state else ())
        # Without them the first evaluation is the best, and only its loss is known.
        best_loss = float(next(iter(state.get("best/figures", np.empty(0)).flat), math.inf))
        for score in require_array(state, "scores", None).tolist():
            self._record(score, next(losses, best_loss))
        self.recent.restore(strip_prefix("recent", state), fits)
        self.period.restore(strip_prefix("period", state), fits)
        if step and not self.period.updates:
            raise EngineError("period/sums counts no update")
        if self.scores and self._session.spec.data.valid:
            best_step = int(require_array(state, "best/step"))
            collection, frozen = self._session.model.collection, self._session.frozen
            weights = {name: x for name, x in weights.items() if name not in frozen}
            if best_step != step:
                prefix = "best/parameters"
                weights = {name: require_array(state, f"{prefix}/{name}", *x.shape) for name, x in weights.items()}
            weights |= {name: collection[name].values for name in frozen}
            values = require_array(state, "best/figures", len(self._names)).tolist()
            self.best = Best(best_step, dict(zip(self._names, values, strict=True)), weights)
        return fits or not self.period.pool.statistics
