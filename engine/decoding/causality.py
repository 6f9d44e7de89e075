"""Tests whether a model is causal, where its operators do not show it: a mask of the user's own, say, or a `flip`.

The model is run in NumPy on made-up data and weights. Then the tokens from some position on are changed and cut off,
and the scores before it must stay as they were. So must those of one sequence when the tokens of the others change.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.backends.reference import Reference
from engine.core import graph, sizes
from engine.core.errors import EngineError, UpstreamError
from engine.core.parameters import Lookup, Parameter, Read
from engine.core.sizes import Symbol
from engine.core.tensor import Array, Tensor
from engine.decoding.incremental import Incremental
from engine.decoding.model import TeacherForced
from engine.decoding.recomputing import Prefix, Recomputing
from engine.decoding.stepping import Steps
from engine.ops.elementwise import maximum, minimum
from engine.ops.index import CheckIndex
from engine.ops.leaves import Input, Snapshot, placeholder
from engine.ops.pointwise import cast

# Where the time axis can have any size. They are primes, which few other axes are. A model with no steps may hold a
# dilated convolution or a shift, which looks only far ahead.
POSITIONS, POSITIONS_WITHOUT_STEPS = 11, 67
CUTS = (1, 2, 5)  # the positions from which the tokens are changed
OTHER_SIZES, VOCABULARY = 3, 8  # for the batch and other lengths; and for sizes that only the data will tell
# Shares of the largest score. Two runs of one graph round alike, where a step adds up in another order.
LEAK, ROUNDING = 1e-5, 1e-4

_HINTS = {
    **dict.fromkeys(["attention", "scaled_dot_product_attention", "seq_conv"], "give it causal=true"),
    **dict.fromkeys(["lstm", "gru", "rnn", "scan"], "it must run forwards only, and give the output of each step"),
    "batch_norm": "in training it takes its statistics from all positions; layer_norm does not",
}


@dataclass(frozen=True)
class Verdict:
    leak: EngineError | None = None  # says where a position sees a later one
    steps_agree: bool = False  # whether stepping gives the scores of the teacher-forced graph


def _differs(a: Array, b: Array, tolerance: float = LEAK) -> bool:
    scale = np.abs(a[np.isfinite(a)].astype(np.float64)).max(initial=0)
    return not np.allclose(a, b, rtol=0, atol=tolerance * scale if a.dtype.kind == "f" else 0, equal_nan=True)


def _clamped(old: Tensor, new: Tensor) -> Tensor:
    """A made-up id or position that lies outside its table reads the nearest row, and does not end the test."""
    if not isinstance(new.op, CheckIndex):
        return new
    last = cast(new.op.size - 1, new.dtype)
    return graph.with_operands(new, [maximum(minimum(new.operands[0], last), 0)])


class _Trial:
    """The model with made-up inputs in place of its weights, none of which need exist yet."""

    def __init__(self, model: TeacherForced, positions: int) -> None:
        self.positions = positions
        weights = {node: node.op.variable for node in model.order if isinstance(node.op, Read | Snapshot)}
        stand_ins = {node: placeholder(f"weight{at}", node.shape, node.dtype) for at, node in enumerate(weights)}
        # A statistic, such as a variance, may have to be positive.
        self._positive = {stand_ins[x].op for x, variable in weights.items() if not isinstance(variable, Parameter)}
        self._tables = {stand_ins[x].op for x, variable in weights.items() if isinstance(variable, Lookup)}
        (scores,) = graph.Rewriter(_clamped, stand_ins | {model.tokens: model.tokens})([model.scores])
        self.model = TeacherForced(scores, model.tokens)
        self.prefix, self.random = Prefix(self.model), np.random.default_rng(0)
        inputs = Reference().compile([scores, model.tokens]).inputs
        shapes = [*(x.shape for x in inputs.values()), *(x.shape for x in model.order)]
        symbols = {atom for shape in shapes for size in sizes.padded_shape(shape) for atom in sizes.leaves(size)}
        self.bindings = {x: self._size(x) for x in symbols if isinstance(x, Symbol)}
        self.is_guess = any(symbol.deferred for symbol in self.bindings)
        atoms = (atom for shape in shapes for size in shape for atom in sizes.ragged_atoms(size))
        self._extents = {atom.lengths.op: atom.extent for atom in atoms}
        self.feeds = {key: self._made_up(node) for key, node in inputs.items()}

    def _size(self, symbol: Symbol) -> int:
        if symbol in self.model.atoms:
            return self.prefix.size_for(self.positions)
        return VOCABULARY if symbol.deferred else OTHER_SIZES

    def _made_up(self, node: Tensor) -> Array:
        assert isinstance(node.op, Input)
        shape = [sizes.concrete(size, self.bindings) for size in node.shape]
        if node.op in self._extents:
            return np.full(shape, sizes.concrete(self._extents[node.op], self.bindings), node.dtype)
        if not node.is_float or node.op.default is not None:
            return np.full(shape, node.op.default or 0, node.dtype)
        values = self.random.random(shape, node.dtype.type)
        if node.op in self._positive:
            return np.asarray(values + 0.5)
        fan_in = shape[-1] if len(shape) > 1 and node.op not in self._tables else 1
        return np.asarray((values - 0.5) * (3 / math.sqrt(max(fan_in, 1))))

    def values(self, fixed: Sequence[Tensor]) -> list[Array]:
        return Reference().compile(fixed).start_bound(self.feeds, self.bindings)


class _Recorder:
    """Keeps of each node what lies at the `kept` places, along each axis that has a given `extent`."""

    def __init__(self) -> None:
        self.extent, self.kept = 0, range(0)
        self.seen: dict[Tensor, list[Array]] = {}

    def __call__(self, node: Tensor, operands: Sequence[Any], value: Any) -> Any:
        if self.kept and not node.loops and not isinstance(value, list):
            axes = [axis for axis, size in enumerate(np.shape(value)) if size == self.extent]
            self.seen[node] = [np.take(value, self.kept, axis) for axis in axes] or [np.asarray(value)]
        return value


def _culprit(before: dict[Tensor, list[Array]], after: dict[Tensor, list[Array]]) -> Tensor:
    """From the scores back, the first node that changed at the kept places although its operands did not."""

    def leaks(node: Tensor) -> bool:
        if node not in before:  # a scan
            return any(map(leaks, node.operands))
        return node.ndim > 1 and all(map(_differs, before[node], after[node]))

    def changed_operands(node: Tensor) -> list[Tensor]:
        return [x for x in node.operands if x not in before or all(map(_differs, before[x], after[x]))]

    node = next(node for node in reversed(before) if node.is_float)
    while found := [x for x in changed_operands(node) if leaks(x)]:
        node = found[0]
    return node


def _refusal(node: Tensor, fault: str = "a position see a later one", hints: Mapping[str, str] = _HINTS) -> EngineError:
    function = node.origin.function if node.origin else ""
    subject = f"`{function}` lets" if function.isidentifier() else "it lets"
    hint = f"; {hints[function]}" if function in hints else ""
    return UpstreamError(f"decode cannot run this model: {subject} {fault}{hint}", node.origin)


def _steps_agree(trial: _Trial, tokens: Array, scores: Array, lengths: Array) -> bool:
    steps, tokens = Steps.of(trial.model), tokens.reshape(-1, tokens.shape[-1])
    decoder = Incremental(steps, Reference())
    decoder.load(trial.values(list(steps.memory.fixed)), trial.bindings)
    examples = (lengths == lengths.max()).nonzero()[0]
    rows, count = np.arange(len(examples)), min(lengths.max(), POSITIONS)
    decoder.start(examples, tokens[examples], np.zeros_like(examples))
    found = np.stack([decoder.step(rows, tokens[examples, at]).logits for at in range(count)], 1)
    return not _differs(scores.reshape(-1, *scores.shape[-2:])[examples, :count], found, ROUNDING)


def _examine(trial: _Trial, has_steps: bool) -> Verdict:
    recorder = _Recorder()
    decoder = Recomputing(trial.prefix, Reference(recorder))
    decoder.load(trial.values(list(trial.prefix.fixed)), trial.bindings)
    shape, bindings = decoder.shape(trial.positions)
    kinds = min(sizes.concrete(trial.model.scores.width, bindings), 4)
    tokens = trial.random.integers(0, kinds, shape)
    scores, lengths = decoder.whole(tokens, shape[-1], bindings)

    def culprit(axis: int, kept: range, length: int) -> Tensor | None:
        """The node by which scores at the `kept` places of an axis see the tokens at the others, if they do."""
        changed = np.where(np.isin(np.indices(shape)[axis], kept), tokens, (tokens + 1) % kinds)
        if not _differs(scores.take(kept, axis), decoder.whole(changed, length, bindings)[0].take(kept, axis)):
            return None
        runs = []
        for own, positions in (tokens, shape[-1]), (changed, length):
            recorder.extent, recorder.kept, recorder.seen = shape[axis], kept, {}
            decoder.whole(own, positions, bindings)
            runs.append(recorder.seen)
        return _culprit(*runs)

    *rows, time = range(len(shape))
    for cut in (cut for cut in CUTS if cut < shape[time]):
        if (node := culprit(time, range(cut), cut)) is not None:
            return Verdict(_refusal(node))
    for axis in () if has_steps else rows:  # a step has no way to read another sequence
        for kept in range(1), range(shape[axis] - 1, shape[axis]):
            if (node := culprit(axis, kept, shape[time])) is not None:
                return Verdict(_refusal(node, "one sequence see the tokens of another", hints={}))
    if trial.is_guess or not has_steps:  # caches need their real sizes
        return Verdict(steps_agree=has_steps)
    return Verdict(steps_agree=_steps_agree(trial, tokens, scores, lengths.reshape(-1)))


def examine(model: TeacherForced, has_steps: bool) -> Verdict:
    """A custom operator may refuse made-up values. Its model is then taken on trust, and recomputed on the prefix."""
    trial = _Trial(model, POSITIONS if has_steps else POSITIONS_WITHOUT_STEPS)
    try:
        return _examine(trial, has_steps)
    except EngineError:
        return Verdict()
    except (ValueError, IndexError):
        if trial.is_guess:  # a vocabulary was taken to equal some other size
            return Verdict(steps_agree=has_steps)
        raise
