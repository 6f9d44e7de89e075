"""`decode`, the operator that runs a teacher-forced model on its own choices."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from engine.backends.base import Backend
from engine.core import graph, sizes
from engine.core.errors import BadValue, EngineError, Origin, ShapeError, current_origin, located
from engine.core.registry import Continues
from engine.core.scope import open_trace
from engine.core.sizes import Poly, Shape, Size, Symbol, describe
from engine.core.tensor import INT32, Array, Operand, Tensor, hooks
from engine.decoding.layout import TOKENS
from engine.decoding.model import TeacherForced, is_weight
from engine.decoding.plan import Plan
from engine.decoding.search import Strategy, Task, beam_search, sample
from engine.ops import ragged, random, views
from engine.ops.leaves import as_tensor
from engine.ops.pointwise import cast
from engine.ops.scan import MAX_STEPS
from engine.ops.staged import Stage, Staged

HEADING = "Decoding"

_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Decode(Staged):
    """Operands: for each example its prompt, that prompt's length, its steps and its seed; what the plan computes once;
    and the weights. Results: the new ids, and how many each example has.
    """

    plan: Plan
    strategy: Strategy
    until: tuple[int, ...]
    extent: Size  # of the new ids
    origin: Origin | None
    key: str = field(default_factory=lambda: f"decode{next(_numbers)}")
    lock: threading.Lock = field(default_factory=threading.Lock)  # the plan's caches serve one batch at a time
    name = "decode"

    def feed_key(self, position: int) -> str:
        return f"{self.key}.{position}"

    def needed(self, node: Tensor) -> Sequence[Tensor]:
        """The weights are left out, since the decoder's own programs read them."""
        return node.operands[: 4 + len(self.plan.fixed)]

    def prepare(self, node: Tensor, backend: Backend) -> Stage:
        if self.plan.leak:
            raise self.plan.leak
        return _Stage(self, backend)


def decodings(values: Sequence[Tensor]) -> list[Decode]:
    """The calls of `decode` that the values need, if only for the lengths of their results."""

    def needs(node: Tensor) -> list[Tensor]:
        lengths = (atom.lengths for size in node.shape for atom in sizes.ragged_atoms(size))
        return [*node.operands, *lengths]

    return list({node.op: None for node in graph.topological(values, needs) if isinstance(node.op, Decode)})


class _Stage:
    def __init__(self, op: Decode, backend: Backend) -> None:
        self._op, self._decoder = op, op.plan.decoder(backend, op.strategy.beam)

    def __call__(
        self, values: Sequence[Array], bindings: Mapping[Symbol, int]
    ) -> tuple[dict[str, Array], dict[Symbol, int]]:
        prompts, lengths, steps, seeds = map(np.asarray, values[:4])
        rows, most = steps.shape, int(steps.max(initial=1))
        (examples,) = (steps.reshape(-1) > 0).nonzero()  # which leaves out the padding of ragged rows
        given = (x.reshape(steps.size, *x.shape[len(rows) :])[examples] for x in (prompts, lengths, steps))
        task, extent = Task(examples, *given), self._op.extent
        with self._op.lock, located(self._op.origin):
            if most > MAX_STEPS:
                raise BadValue.saying(f"decode takes at most {MAX_STEPS:,} steps, but got {most:,}")
            if (task.lengths < 1).any():
                raise BadValue.saying("decode needs a first token, but the prompt of an example is empty")
            own = {atom: most for atom in sizes.leaves(extent) if isinstance(atom, Symbol) and atom not in bindings}
            width = sizes.concrete(extent, {**bindings, **own})
            ids, counts = np.zeros((steps.size, max(width, 0)), INT32), np.zeros(steps.size, INT32)
            if len(examples):
                self._decoder.load(values[4:], bindings)
                try:
                    self._search(task, seeds.reshape(-1), ids, counts)
                except BadValue as error:
                    raise self._explained(error, task) from None
        results = ids.reshape(*rows, ids.shape[1]), counts.reshape(rows)
        return {self._op.feed_key(at): result for at, result in enumerate(results)}, own

    def _search(self, task: Task, seeds: Array, ids: Array, counts: Array) -> None:
        strategy, until = self._op.strategy, self._op.until

        def draws(examples: Array, step: int) -> Array:
            uniform: Array = (random.MIX.numpy(seeds[examples], np.array([step])) + 0.5) / 2**32
            return uniform

        if strategy.beam > 1:
            found = beam_search(self._decoder, task, strategy, lambda new: np.isin(new[:, -1], until), len(until))
            for example, own in zip(task.examples, found, strict=True):
                ids[example, : len(own)], counts[example] = own, len(own)
            return
        for step, (rows, tokens) in enumerate(sample(self._decoder, task, strategy, until, draws)):
            ids[task.examples[rows], step], counts[task.examples[rows]] = tokens, step + 1

    def _explained(self, error: BadValue, task: Task) -> EngineError:
        """An index out of range, in the words of decoding if it is a position."""
        found = self._op.plan.out_of_range("positions", np.arange((task.lengths + task.steps).max() - 1))
        if found and found[0].origin == error.origin:
            message = f"decode has run past the {found[1]} positions that this table has; lower `steps`"
            return BadValue.saying(message, error.origin)
        return error


def _per_example(x: Tensor, rows: Shape, *last: Size) -> Tensor:
    """`x` for every example, from a value for all of them or for the leading axes of `rows`."""
    leading = x.ndim - len(last)
    x = views.reshaped(x, (*x.shape[:leading], *[1] * (len(rows) - leading), *last))
    return views.stretched(cast(x, INT32), (*rows, *last))


def _has_rows(shape: Shape, rows: Shape) -> bool:
    return len(shape) <= len(rows) and None not in map(sizes.unify, shape, rows)


def _prompts(start: Operand, rows: Shape) -> Tensor:
    """`[*rows, length]`, from an id, a list of ids, an id for each example, or a prompt for each."""
    x = as_tensor(start)
    if x.dtype.kind == "i" and not isinstance(start, list) and _has_rows(x.shape, rows):
        x = views.reshaped(x, (*x.shape, 1))
    if x.dtype.kind != "i" or not _has_rows(x.shape[:-1], rows) or x.width == 0:
        raise ShapeError(
            f"decode starts from an id, one for each example {describe(rows)} or a prompt for each "
            f"{describe(rows)[:-1]}, length], but got {x.dtype}{describe(x.shape)}"
        )
    return _per_example(x, rows, x.width)


def _limits(steps: Operand, rows: Shape, name: str) -> tuple[Tensor, Size]:
    """The most steps of each example, and a size that holds them all."""
    if isinstance(steps, int) and not 1 <= steps <= MAX_STEPS:
        raise EngineError(f"decode takes 1 to {MAX_STEPS:,} steps, but got {steps}")
    if isinstance(steps, int | Poly):
        return views.stretched(ragged.size_value(steps, rows), rows), sizes.largest(steps)
    x = as_tensor(steps)
    if x.dtype.kind != "i" or not _has_rows(x.shape, rows):
        raise ShapeError(
            f"decode needs a whole number of steps, or one for each example {describe(rows)}, "
            f"but got {x.dtype}{describe(x.shape)}"
        )
    return _per_example(x, rows), sizes.symbol(name) if x.is_symbolic else int(x.numpy().max(initial=1))


def _plain_ids(what: str, value: object) -> list[int]:
    """The ids that an argument gives as numbers, alone or in a list."""
    ids = [int(one) for one in (value if isinstance(value, list) else [value]) if isinstance(one, Integral)]
    if isinstance(value, str):
        raise EngineError(f"decode has no vocabulary in which to look up {value!r}; give `{what}` as an id")
    if min(ids, default=0) < 0:
        raise EngineError(f"`{what}` must be an id, 0 or more, but got {min(ids)}")
    return ids


def _check_tables(plan: Plan, start: Sequence[int], prompts: Tensor, steps: Size) -> None:
    """Refuse what is sure to lie outside a table of tokens or of positions."""
    if found := plan.out_of_range(TOKENS, start):
        raise EngineError(f"decode cannot start from the id {found[1]}, which lies outside the model's vocabulary")
    given = prompts.width if isinstance(prompts.width, int) else 1
    if isinstance(steps, int) and (found := plan.out_of_range("positions", np.arange(given + steps - 1))):
        check, rows = found
        table = f" in `{check.origin.entry}`" if check.origin else ""
        prompt = f" after a prompt of {given}" if given > 1 else ""
        raise EngineError(
            f"decode cannot take {steps} steps{prompt}: the table of positions{table} has {rows}, "
            f"which allows {max(rows - given + 1, 0)}"
        )


@Continues("tokens", named=("start", "until"))
def decode(
    scores: Operand,
    tokens: Operand,
    start: Operand | str,
    steps: Operand,
    until: int | str | None = None,
    beam: int = 1,
    length_penalty: float = 1.0,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """Run the graph between `tokens` `[batch, time]` and `scores` `[batch, time, classes]` on its own choices.

    It begins with `start`, a token or a prompt, and gives the new ids: at most `steps`, up to and with `until`.
    It takes the best token, searches with `beam` beams, or samples at a `temperature` above 0, among the `top_k`
    likeliest tokens or the fewest that have a probability of `top_p`. See [Decoding](decoding.md).
    """
    strategy = Strategy(beam, length_penalty, temperature, top_k, top_p)
    model = TeacherForced(as_tensor(scores), as_tensor(tokens))
    known, ends = _plain_ids("start", start), _plain_ids("until", until)
    if until is not None and not isinstance(until, Integral):
        raise EngineError(f"`until` must be one id, but got {until!r:.60}")
    if ends and isinstance(classes := model.scores.width, int) and ends[0] >= classes:
        raise EngineError(f"decode would never choose the id {until} of `until`: the scores have {classes} classes")

    origin, trace, rows = current_origin(), open_trace(), tuple(map(ragged.as_batch, model.rows))
    name = f"{origin.entry}.steps" if origin else "steps"
    assert not isinstance(start, str)
    prompts, (limits, extent) = _prompts(start, rows), _limits(steps, rows, f"{name}{next(_numbers)}")
    plan = Plan.of(model)
    if plan.leak and not (trace and trace.training):  # batch_norm, for one, is causal only outside training
        raise plan.leak
    _check_tables(plan, known, prompts, steps if isinstance(steps, int) else sizes.BATCH)

    lengths = views.reshaped(views.stretched(ragged.lengths(prompts.shape, len(rows)), (*rows, 1)), rows)
    seeds = random.random_bits(rows) if temperature else views.filled(0, limits)
    op = Decode(plan, strategy, tuple(ends), extent, origin)
    node = graph.several(op, [prompts, lengths, limits, seeds, *plan.fixed, *filter(is_weight, model.order)])
    ids, counts = graph.result(node, 0, INT32, (*rows, extent)), graph.result(node, 1, INT32, rows)
    if not ids.is_symbolic:  # from Python; or else each use of the lengths would decode again
        hooks.evaluate([ids, counts])
    return views.stretched(ids, (*rows, ragged.own_size(name, extent, counts, op.key, least=0)))
