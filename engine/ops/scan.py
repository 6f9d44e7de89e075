"""Recurrences: `scan`, and what is built directly on it."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from engine.core import graph, sizes
from engine.core.errors import EngineError, ShapeError
from engine.core.registry import functions
from engine.core.scope import current_place, current_trace, placed
from engine.core.sizes import Shape, Size, describe
from engine.core.tensor import BOOL, DTYPES, INT32, INT64, Operand, Tensor, parent_axes
from engine.ops import ragged, views
from engine.ops.elementwise import where
from engine.ops.leaves import as_tensor, placeholder
from engine.ops.loop import Scan, argument
from engine.ops.pointwise import Pointwise, cast
from engine.ops.reduce import PRODUCT, SUM, identity
from engine.ops.shape import reshape

# (one slice of each sequence, the states) -> (the next states, the values to stack)
Step: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Operand], Sequence[Operand]]]
# (the next states, the values to stack) -> true for each row that ends with this step
Until: TypeAlias = Callable[[Sequence[Operand], Sequence[Operand]], Operand]

MAX_STEPS = 100_000
CARRY_STARTED = "carry.started"  # the feed that is true once there is a previous batch


def _step_axis(sequences: Sequence[Tensor]) -> int:
    """The last axis but one of the widest sequence; for ids shaped [batch, time], the last."""
    rank = max(x.ndim for x in sequences)
    axis = max(min(rank - 2, min(x.ndim for x in sequences) - 1), 0)
    return 1 if axis == 0 and all(x.ndim > 1 and x.shape[0] == sizes.BATCH for x in sequences) else axis


def _per_row(x: Tensor, rows: Shape, prefer_rows: bool = False) -> Tensor:
    """`x` with the row axes in front, whether it was given for one example or for the batch."""
    shared = 0
    while shared < min(len(rows), x.ndim) and sizes.padded(x.shape[shared]) == sizes.padded(rows[shared]):
        shared += 1
    if shared == x.ndim and all(isinstance(size, int) for size in x.shape) and not prefer_rows:
        shared = 0  # zeros(4) is one example's state even when the batch happens to hold four
    rest = x.shape[shared:]
    return views.stretched(views.reshaped(x, (*x.shape[:shared], *[1] * len(rows[shared:]), *rest)), rows + rest)


def as_next(value: Operand, state: Tensor, name: str) -> Tensor:
    value = as_tensor(value)
    if DTYPES.index(value.dtype) > DTYPES.index(state.dtype) and value.dtype.kind != state.dtype.kind:
        raise EngineError(f"state {name} starts as {state.dtype}, but its next value is {value.dtype}")
    try:
        value = views.broadcast_to(cast(value, state.dtype), state.shape)
    except ShapeError:
        raise ShapeError(
            f"state {name} has shape {describe(state.shape)}, but its next value has {describe(value.shape)}"
        ) from None
    return views.relabel(value, state.shape)


def _aligned(over: Sequence[Operand], axis: int | None) -> tuple[list[Tensor], Shape]:
    """The sequences, and the axes that they share: the rows, then the one to step along."""
    sequences = [as_tensor(x) for x in over]
    if not sequences or not all(x.ndim for x in sequences):
        raise ShapeError("scan needs a number of steps or at least one sequence, each with an axis to step along")
    axis = _step_axis(sequences) if axis is None else sequences[0].axis(axis)
    leading = list(sequences[0].shape[: axis + 1])
    for x in sequences[1:]:
        joint = [sizes.unify(a, b) for a, b in zip(leading, x.shape, strict=False)]
        if len(joint) <= axis or None in joint:
            raise ShapeError(
                f"scan steps along axis {axis}, so its sequences must agree up to there, "
                f"but got {describe(sequences[0].shape)} and {describe(x.shape)}"
            )
        leading = [size for size in joint if size is not None]
    sequences = [views.stretched(x, (*leading, *x.shape[axis + 1 :])) for x in sequences]
    for x in sequences:
        if any(axis in ragged.parents(x.shape, other) for other in range(x.ndim)):
            raise ShapeError(f"scan cannot step along {leading[axis]} of {describe(x.shape)}: lengths vary over it")
    return sequences, tuple(leading)


def example_axes(state: Sequence[Operand]) -> Shape:
    """The batch axis, and the ragged axes after it that all batched states share: [batch, time] to decode each word."""
    shapes = [shape for x in state if (shape := as_tensor(x).shape)[:1] == (sizes.BATCH,)]
    rows: list[Size] = [sizes.BATCH]
    for axis, size in enumerate(max(shapes, key=len, default=())[1:-1], 1):
        if not sizes.is_ragged(size) or any(shape[axis : axis + 1] != (size,) for shape in shapes):
            break
        rows.append(size)
    return tuple(rows)


def _counted(steps: Size, rows: Sequence[Size] | None, state: Sequence[Operand]) -> Shape:
    """The rows, then the number of steps, of a scan over no sequence."""
    if isinstance(steps, int) and not 1 <= steps <= MAX_STEPS:
        raise EngineError(f"scan takes 1 to {MAX_STEPS:,} steps, but got {steps}")
    if rows is None:
        shapes = [as_tensor(x).shape for x in state]
        is_batched = sizes.is_ragged(steps) or any(shape[:1] == (sizes.BATCH,) for shape in shapes)
        rows = example_axes(state) if is_batched else max(shapes, key=len, default=())[:-1]
    if any(parent_axes(atom, rows) is None for atom in sizes.ragged_atoms(steps)):
        raise ShapeError(f"scan cannot take {steps} steps for each of {describe(rows)}: it varies over other axes")
    if (most := sizes.largest(steps)) != sizes.padded(steps):  # the longest example does not take the most steps
        steps = ragged.renamed((*rows, steps), len(rows), most)
    return (*rows, steps)


def leading_axes(
    over: Sequence[Operand], state: Sequence[Operand], axis: int | None, steps: Size | None, rows: Sequence[Size] | None
) -> tuple[list[Tensor], Shape]:
    """A scan's sequences; and its rows, followed by its number of steps."""
    if steps is not None and (len(over) or axis is not None):
        raise EngineError("scan takes sequences or a number of steps, not both")
    return _aligned(over, axis) if steps is None else ([], _counted(steps, rows, state))


def scan(
    step: Step,
    over: Sequence[Operand] = (),
    state: Sequence[Operand] = (),
    *,
    axis: int | None = None,
    steps: Size | None = None,
    rows: Sequence[Size] | None = None,
    until: Until | None = None,
    reverse: bool = False,
    carry: bool = False,
    names: Sequence[str] = (),
    per_example: Container[int] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step` along an axis of the sequences, or `steps` times; give the final states and the stacked values.

    With `steps`, `rows` are the axes of the examples: by default the batch and the ragged axes that follow it in every
    state, or with no batch all but the last of the widest state.

    `until` is given what `step` returned, and says which examples have just taken their last step. The stacked
    values are then ragged. With `carry`, a batch starts from the last one's final states, with no gradient between
    them. `names` label the states in errors. The states at the positions `per_example` are for the batch, even where
    their shapes would also do for one example.
    """
    if steps is None and rows is not None:
        raise EngineError("scan takes rows only with a number of steps; sequences have their own")
    if until is not None and (reverse or current_place().steps):
        raise EngineError(f"a scan with until cannot run {'in reverse' if reverse else 'inside another scan'}")
    sequences, (*leading, length) = leading_axes(over, state, axis, steps, rows)
    rows = tuple(leading if until is None else map(ragged.as_batch, leading))
    sequences = [views.stretched(x, (*rows, *x.shape[len(rows) :])) for x in sequences]

    initial = [_per_row(as_tensor(x), rows, at in per_example) for at, x in enumerate(state)]
    keys = _carry_keys(initial) if carry else []
    for position, key in enumerate(keys):
        previous = placeholder(key, initial[position].shape, initial[position].dtype, default=0)
        initial[position] = where(placeholder(CARRY_STARTED, (), BOOL, default=0), previous, initial[position])

    op = Scan.start(length, rows, reverse)
    slices = [argument(op.loop, x.dtype, views.replaced(x.shape, len(rows))) for x in sequences]
    states = [argument(op.loop, x.dtype, x.shape) for x in initial]
    place = current_place()
    with placed(replace(place, steps=(*place.steps, op.position))):
        following, returned = step(list(slices), list(states))
        stops = None if until is None else _as_stops(until(following, returned), rows)
    if len(following) != len(states):
        raise EngineError(f"scan has {len(states)} states, but its step gives {len(following)} next values")
    op = replace(
        op,
        slices=tuple(slices),
        states=tuple(states),
        next=tuple(map(as_next, following, states, names or map(str, range(len(states))))),
        stacked=tuple(_per_row(x, rows, op.varies(x)) for x in map(as_tensor, returned)),
    )
    if stops is not None:
        taken = _steps_taken(op, stops, sequences, initial)
        name = f"{place.site}.steps".lstrip(".")
        op = replace(op, length=ragged.own_size(name, sizes.padded(length), taken, op.loop, least=1))
        sequences = [views.relabel(x, views.replaced(x.shape, len(rows), op.length)) for x in sequences]
    finals, stacked, _ = op.results(op.close(sequences, initial))
    if keys:
        current_trace().carried.update(zip(keys, finals, strict=True))
    return finals, stacked


def _as_stops(value: Operand, rows: Shape) -> Tensor:
    given = as_tensor(value)
    stops = _per_row(given, rows)
    if given.dtype != BOOL or any(size != 1 for size in stops.shape[len(rows) :]):
        raise ShapeError(
            f"until needs true or false for each example, bool{describe(rows)}, "
            f"but got {given.dtype}{describe(given.shape)}"
        )
    return views.reshaped(stops, rows)


def _steps_taken(op: Scan, stops: Tensor, sequences: Sequence[Tensor], initial: Sequence[Tensor]) -> Tensor:
    """Each row's number of steps, from a run of its own.

    The scan proper then has a ragged length like any other. Merely freezing the states would not do: whatever NaN
    a step after the end gave would reach the gradients.
    """
    trial = Scan.start(op.length, op.rows, reverse=False)
    slices, states = ([argument(trial.loop, x.dtype, x.shape) for x in own] for own in (op.slices, op.states))
    renewed = dict(zip((op.position, *op.slices, *op.states), (trial.position, *slices, *states), strict=True))
    captured = {node: node for node in op.body([stops, *op.next]) if not op.varies(node)}
    stops, *following = graph.substitute([stops, *op.next], captured | renewed)
    has_ended, count = argument(trial.loop, BOOL, op.rows), argument(trial.loop, INT32, op.rows)
    ends = has_ended | stops
    # A row that has ended keeps the state of its last step, since the one after may be no valid index.
    held = [
        where(views.reshaped(ends, op.rows + (1,) * (old.ndim - len(op.rows))), old, new)
        for old, new in zip(states, following, strict=True)
    ]
    trial = replace(
        trial,
        slices=tuple(slices),
        states=(*states, has_ended, count),
        next=(*held, ends, where(has_ended, count, count + 1)),
    )
    return trial.results(trial.close(sequences, [*initial, views.filled(0, has_ended), views.filled(0, count)]))[0][-1]


def _carry_keys(states: Sequence[Tensor]) -> list[str]:
    if current_place().steps:
        raise EngineError("state cannot be carried between batches from inside another scan")
    if any(sizes.is_ragged(size) for x in states for size in x.shape):
        raise ShapeError("a state with a ragged axis cannot be carried between batches")
    return [current_trace().next_name(current_place().site, "carry") for _ in states]


@dataclass(frozen=True)
class CumulativeSum(graph.Composite):
    """Running totals along an axis of its input, which is dense."""

    axis: int
    name = "cumsum"


def _along_one_axis(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    x = x if x.is_float else cast(x, INT64)
    return (reshape(x, [-1]), 0) if axis is None else (x, x.axis(axis))


def _running(combine: Pointwise, dense: Tensor, axis: int) -> Tensor:
    op = Scan.start(dense.shape[axis], dense.shape[:axis], reverse=False)
    value, total = (argument(op.loop, dense.dtype, views.replaced(dense.shape, axis)) for _ in range(2))
    running = combine(total, value)
    op = replace(op, slices=(value,), states=(total,), next=(running,), stacked=(running,))
    return op.results(op.close([dense], [views.filled(identity(combine, dense.dtype), total)]))[1][0]


@functions
def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """Running totals along an axis."""
    x, axis = _along_one_axis(x, axis)
    dense = views.fill_padding(x)
    return views.relabel(CumulativeSum(axis)(_running(SUM, dense, axis), dense), x.shape)


@functions
def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """Running products along an axis."""
    x, axis = _along_one_axis(x, axis)
    return views.relabel(_running(PRODUCT, views.fill_padding(x, 1), axis), x.shape)
