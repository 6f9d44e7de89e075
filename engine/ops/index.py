"""Reading elements at computed positions, and adding into them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from engine.core import sizes
from engine.core.errors import BadValue, EngineError, Origin, ShapeError, current_origin, located
from engine.core.parameters import Lookup, Read
from engine.core.registry import functions
from engine.core.sizes import Size
from engine.core.tensor import INT32, Array, Gradients, Mixing, Operand, Primitive, SizeOf, Tensor
from engine.ops import elementwise, ragged, views
from engine.ops.leaves import Snapshot, as_tensor
from engine.ops.pointwise import cast
from engine.ops.reduce import MAX, identity


def _everywhere(x: Tensor) -> Mixing:
    return Mixing(tuple(range(x.ndim)))


def _coordinates(index: Array, shared: int) -> tuple[Array, ...]:
    return (*np.indices(index.shape, sparse=True)[:shared], index)


@dataclass(frozen=True)
class CheckIndex(Primitive):
    """The operand itself, once it is known to lie in 0..size−1. Nothing else guards memory.

    Where `size` has been rounded up, a second operand gives the exact one.
    """

    size: Size
    name = "check_index"

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Any:
        index, size = np.asarray(values[0]), int(values[1]) if len(values) > 1 else size_of(self.size)
        wrong = index[(index < 0) | (index >= max(size, 1))]
        if wrong.size:
            raise BadValue(int(wrong[0]), size, node.origin)
        return index

    def mixes(self, node: Tensor) -> Sequence[Mixing]:
        return [_everywhere(node)]


@dataclass(frozen=True)
class Gather(Primitive):
    """x [*shared, n, *rest] at index [*shared, *picks] gives [*shared, *picks, *rest]."""

    shared: int
    name = "gather"

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Any:
        x, index = values
        return x[_coordinates(np.asarray(index), self.shared)]

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        x, index = node.operands
        return [scatter(upstream, index, self.shared, x.shape[self.shared]), None]

    def mixes(self, node: Tensor) -> Sequence[Mixing | None]:
        x, index = node.operands
        along = Mixing((self.shared,)) if sizes.is_ragged(x.shape[self.shared]) else None
        return [along, None if isinstance(index.op, CheckIndex) else _everywhere(index)]


@dataclass(frozen=True)
class Scatter(Primitive):
    """The transpose of `Gather`: values add up, in order, at their indices.

    With nothing shared, its operands are the (rows, ids) of a sparse gradient.
    """

    shared: int
    name = "scatter"

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Array:
        total = np.zeros(tuple(map(size_of, node.shape)), node.dtype)
        np.add.at(total, _coordinates(np.asarray(values[1]), self.shared), values[0])
        return total

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [gather(upstream, node.operands[1], self.shared), None]

    def mixes(self, node: Tensor) -> Sequence[Mixing | None]:
        index = node.operands[1]
        return [Mixing(tuple(range(self.shared, index.ndim))), _everywhere(index)]


@dataclass(frozen=True)
class ScatterMax(Primitive):
    """Like `Scatter`, it takes the largest of the values at each index. A place that gets none may hold anything."""

    shared: int
    name = "scatter_max"

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Array:
        largest = np.zeros(tuple(map(size_of, node.shape)), node.dtype)
        places = _coordinates(np.asarray(values[1]), self.shared)
        largest[places] = values[0]
        np.maximum.at(largest, places, values[0])
        return largest

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        values, index = node.operands
        wins = values == gather(node, index, self.shared)
        ties = scatter(cast(wins, values.dtype), index, self.shared, node.shape[self.shared])
        return [elementwise.where(wins, gather(upstream / elementwise.maximum(ties, 1), index, self.shared), 0), None]

    def mixes(self, node: Tensor) -> Sequence[Mixing | None]:
        index = node.operands[1]
        return [Mixing(tuple(range(self.shared, index.ndim)), identity(MAX, node.dtype)), _everywhere(index)]


def gather(x: Tensor, index: Tensor, shared: int) -> Tensor:
    """The caller sees to it that real elements of `index` are in range."""
    size = x.shape[shared]
    if sizes.lower_bound(sizes.padded(size)) < 1:
        # The axis may turn out empty, and index 0 must stay readable.
        spare = views.filled(0, x, views.replaced(x.shape, shared, 1))
        x = views.concatenated([x, spare], shared, sizes.padded(size) + 1)
    index = views.stretched(index, (*x.shape[:shared], *index.shape[shared:]))
    return Tensor(Gather(shared), [x, index], x.dtype, (*index.shape, *x.shape[shared + 1 :]))


def scatter(values: Tensor, index: Tensor, shared: int, size: Size) -> Tensor:
    shape = (*values.shape[:shared], size, *values.shape[index.ndim :])
    return Tensor(Scatter(shared), [values, index], values.dtype, shape)


def scatter_max(values: Tensor, index: Tensor, shared: int, size: Size) -> Tensor:
    shape = (*values.shape[:shared], size, *values.shape[index.ndim :])
    return Tensor(ScatterMax(shared), [values, index], values.dtype, shape)


def gather_along(x: Tensor, index: Tensor, axis: int, size: Size | None = None) -> Tensor:
    """Unchecked `take_along_axis`, for operands of one rank. `size` labels the result's axis."""
    others = [views.replaced(operand.shape, axis, 1) for operand in (x, index)]
    joint = views.broadcast_shapes(others, "take_along_axis")
    final = views.replaced(joint, axis, index.shape[axis] if size is None else size)
    # Axes along which the index does not vary go last, and are copied as whole rows.
    rest = [other for other in range(axis + 1, x.ndim) if index.shape[other] == 1]
    rest = [other for other in rest if all(other not in ragged.parents(x.shape, a) for a in range(x.ndim))]
    shared = [other for other in range(x.ndim) if other != axis and other not in rest]
    order = [*shared, axis, *rest]
    x = views.transposed(views.stretched(x, views.replaced(joint, axis, x.shape[axis])), order)
    index = views.transposed(index, order)
    index = views.reshaped(index, index.shape[: len(shared) + 1])
    index = views.stretched(index, [final[other] for other in (*shared, axis)])
    picked = gather(x, index, len(shared))
    return views.transposed(picked, [order.index(other) for other in range(len(order))])


def gather_or_zero(x: Tensor, index: Tensor, axis: int, size: Size) -> Tensor:
    """`gather_along`, giving zero for an index before or after the example's own elements."""
    index = views.reshaped(index, (1,) * (x.ndim - index.ndim) + index.shape)
    inside = (index >= 0) & (index < ragged.lengths(x.shape, axis))
    picked = gather_along(x, elementwise.where(inside, index, 0), axis, size)
    return elementwise.where(inside, picked, views.filled(0, x, ()))


def _as_index(indices: Operand, function: str) -> Tensor:
    index = as_tensor(indices)
    if index.dtype.kind != "i":
        hint = "; to select by a condition, use where" if index.dtype.kind == "b" else ""
        raise EngineError(f"{function} needs integer indices, but got {index.dtype}{hint}")
    return index


def checked(index: Tensor, size: Size, from_end: bool = False) -> Tensor:
    """`index`, known to be in range. With `from_end`, negative indices count from the end."""
    if from_end:
        wrapped = index + size
        index = elementwise.where((index < 0) & (wrapped >= 0), wrapped, index)
    return Tensor(CheckIndex(sizes.padded(size)), [index], index.dtype, index.shape)


def required(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """`x`, once `holds` is known to be true of all real elements. Otherwise the program fails with the message."""
    with located(replace(current_origin() or Origin("", ""), requirement=message)):
        zeros = checked(elementwise.cast(~holds, INT32), 1)  # every back end already reports a bad index
    return elementwise.where(zeros == 0, x, views.filled(0, x, ()))


def _take_from_own_elements(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`take` along a ragged axis. A position past a row's end gives zero, since an error would depend on padding."""
    if max(ragged.parents(x.shape, axis), default=0) > axis:
        raise ShapeError(f"cannot index {x.shape[axis]} in {sizes.describe(x.shape)}: put its examples before it")
    length = ragged.size_value(x.shape[axis], (*x.shape[:axis], *[1] * index.ndim))
    index = views.reshaped(index, (1,) * axis + index.shape)
    position = elementwise.where(index < 0, index + length, index)
    inside = (position >= 0) & (position < length)
    picked = gather(x, elementwise.where(inside, position, 0), axis)
    inside = views.reshaped(inside, inside.shape + (1,) * (x.ndim - axis - 1))
    return elementwise.where(inside, picked, views.filled(0, x, ()))


@functions
def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """Pick along one axis, which the axes of `indices` replace. `table[ids]` is `take(table, ids, axis=0)`."""
    from engine.ops.shape import reshape

    x, index = as_tensor(x), _as_index(indices, "take")
    if axis is None:
        x, axis = reshape(x, [-1]), 0

    def pick(operands: Sequence[Tensor], axis: int) -> Tensor:
        (x,) = operands
        size = x.shape[axis]
        if sizes.is_ragged(size):
            return _take_from_own_elements(x, index, axis)
        # A negative id is a fault in the data, not a row counted from the end.
        is_table = isinstance(x.op, Read | Snapshot) and isinstance(x.op.variable, Lookup)
        spread = views.reshaped(index, (1,) * axis + index.shape)
        return gather(x, checked(spread, size, from_end=not is_table), axis)

    return ragged.with_lengths_following([x], x.axis(axis), pick)


@functions
def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """Pick along one axis with different indices for each position on the others. Ranks must be equal."""
    x, index = as_tensor(x), _as_index(indices, "take_along_axis")
    if x.ndim != index.ndim:
        raise ShapeError(
            "take_along_axis needs indices with as many axes as the tensor, "
            f"but got {sizes.describe(x.shape)} and {sizes.describe(index.shape)}"
        )
    axis = x.axis(axis)
    if any(axis in ragged.parents(x.shape, other) for other in range(x.ndim)):
        raise ShapeError(f"take_along_axis cannot mix the examples of ragged {sizes.describe(x.shape)}")
    if sizes.is_ragged(x.shape[axis]):
        position = elementwise.where(index < 0, index + ragged.lengths(x.shape, axis), index)
        return gather_or_zero(x, position, axis, index.shape[axis])
    return gather_along(x, checked(index, x.shape[axis], from_end=True), axis)
