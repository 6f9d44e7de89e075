"""Primitives that move elements without computing: broadcast, reshape, transpose, slice and concatenate.

The constructors here trust their arguments; `engine.ops.shape` holds the functions that check them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.core import sizes
from engine.core.errors import ShapeError
from engine.core.registry import functions
from engine.core.sizes import Shape, Size
from engine.core.tensor import Array, Gradients, Mixing, Operand, Primitive, ShapeLike, SizeOf, Tensor, settle
from engine.ops.leaves import Constant, as_tensor, constant


class View(Primitive):
    """A primitive whose every element is one element of its operand, so compiled code need not copy."""

    def source(self, node: Tensor, index: Sequence[Size]) -> Sequence[Size]:
        """The operand's coordinates for the element at `index`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Broadcast(View):
    """Stretch axes of size 1, keeping the rank. Also marks a dense axis as ragged."""

    name = "broadcast"

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Array:
        return np.broadcast_to(values[0], tuple(map(size_of, node.shape)))

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        from engine.ops.reduce import SUM, reduce

        before = node.operands[0].shape
        return [reduce(SUM, upstream, [axis for axis, size in enumerate(before) if size == 1 != node.shape[axis]])]

    def source(self, node: Tensor, index: Sequence[Size]) -> Sequence[Size]:
        return [0 if size == 1 else at for size, at in zip(node.operands[0].shape, index, strict=True)]


@dataclass(frozen=True)
class FillPadding(Primitive):
    """Make ragged axes dense by writing `fill` into their padding. The mask pass does the writing."""

    fill: float
    name = "fill_padding"

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [upstream]

    def mixes(self, node: Tensor) -> Sequence[Mixing]:
        before = node.operands[0].shape
        return [Mixing(tuple(axis for axis, size in enumerate(before) if size != node.shape[axis]), self.fill)]


@dataclass(frozen=True)
class Reshape(View):
    name = "reshape"

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Array:
        return np.reshape(values[0], tuple(map(size_of, node.shape)))

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [reshaped(upstream, node.operands[0].shape)]

    def groups(self, node: Tensor) -> list[list[int]] | None:
        """The result's axes that each operand axis is split into; None if axes are merged."""
        found: list[list[int]] = []
        axes = iter(axis for axis, size in enumerate(node.shape) if size != 1)
        for size in node.operands[0].shape:
            found.append([])
            while sizes.product(node.shape[axis] for axis in found[-1]) != size:
                if (following := next(axes, None)) is None:
                    return None
                found[-1].append(following)
        return found

    def source(self, node: Tensor, index: Sequence[Size]) -> Sequence[Size]:
        groups = self.groups(node)
        assert groups is not None, "merged axes are read through the operand's storage"
        return [flat_index([index[axis] for axis in axes], [node.shape[axis] for axis in axes]) for axes in groups]


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]
    name = "transpose"

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Array:
        return np.transpose(values[0], self.order)

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [transposed(upstream, [self.order.index(axis) for axis in range(node.ndim)])]

    def source(self, node: Tensor, index: Sequence[Size]) -> Sequence[Size]:
        return [index[self.order.index(axis)] for axis in range(node.ndim)]


@dataclass(frozen=True)
class Slice(View):
    """A run of elements along one axis, starting at the same place in every example."""

    axis: int
    start: Size
    name = "slice"

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Any:
        start = size_of(self.start)
        return values[0][(slice(None),) * self.axis + (slice(start, start + size_of(node.shape[self.axis])),)]

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        whole = node.operands[0].shape[self.axis]
        return [_place_between_zeros([(self.start, upstream)], self.axis, whole)]

    def mixes(self, node: Tensor) -> Sequence[Mixing | None]:
        # A ragged result ends where its examples do; a dense one may reach into the padding.
        return [None if sizes.is_ragged(node.shape[self.axis]) else _along(node.operands[0], self.axis)]

    def source(self, node: Tensor, index: Sequence[Size]) -> Sequence[Size]:
        return replaced(index, self.axis, index[self.axis] + self.start)


@dataclass(frozen=True)
class Concat(Primitive):
    """Operands end to end, each at its padded size."""

    axis: int
    name = "concat"

    def starts(self, node: Tensor) -> list[Size]:
        starts: list[Size] = [0]
        for operand in node.operands[:-1]:
            starts.append(starts[-1] + sizes.padded(operand.shape[self.axis]))
        return starts

    def evaluate(self, node: Tensor, values: Sequence[Any], size_of: SizeOf) -> Array:
        return np.concatenate(values, axis=self.axis)

    def gradient(self, node: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [
            sliced(upstream, self.axis, start, sizes.padded(operand.shape[self.axis]))
            for start, operand in zip(self.starts(node), node.operands, strict=True)
        ]

    def mixes(self, node: Tensor) -> Sequence[Mixing | None]:
        return [_along(operand, self.axis) for operand in node.operands]


def _along(x: Tensor, axis: int) -> Mixing | None:
    return Mixing((axis,)) if sizes.is_ragged(x.shape[axis]) else None


def replaced(shape: Sequence[Size], axis: int, *size: Size) -> Shape:
    """`shape` with any number of sizes in place of one axis."""
    return (*shape[:axis], *size, *shape[axis + 1 :])


def flat_index(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    flat: Size = 0
    for at, size in zip(index, shape, strict=True):
        flat = flat * size + at
    return flat


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x if x.shape == tuple(shape) else Tensor(Reshape(), [x], x.dtype, shape)


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x
    return Tensor(Transpose(tuple(order)), [x], x.dtype, [x.shape[axis] for axis in order])


def between_margins(x: Tensor, axis: int, before: int, after: int, fill: float) -> list[Tensor]:
    """The parts to concatenate for `x` with so many elements of `fill` at each end of an axis."""
    first, last = ([filled(fill, x, replaced(x.shape, axis, n))] if n else [] for n in (before, after))
    return [*first, x, *last]


def sliced(x: Tensor, axis: int, start: Size, size: Size) -> Tensor:
    if start == 0 and size == x.shape[axis]:
        return x
    return Tensor(Slice(axis, start), [x], x.dtype, replaced(x.shape, axis, size))


def concatenated(parts: Sequence[Tensor], axis: int, size: Size) -> Tensor:
    return Tensor(Concat(axis), parts, parts[0].dtype, replaced(parts[0].shape, axis, size))


def stretched(x: Tensor, shape: Sequence[Size]) -> Tensor:
    x = reshaped(x, (1,) * (len(shape) - x.ndim) + x.shape)
    return x if x.shape == settle(shape) else Tensor(Broadcast(), [x], x.dtype, shape)


def filled(value: float, like: Tensor, shape: Sequence[Size] | None = None) -> Tensor:
    return stretched(constant(value, like.dtype), like.shape if shape is None else shape)


def constant_value(x: Tensor) -> float | None:
    """The number in every element of `x`, if it is a constant."""
    while isinstance(x.op, Broadcast | Reshape | Transpose):
        x = x.operands[0]
    return x.op.value if isinstance(x.op, Constant) else None


def fill_padding(x: Tensor, fill: float = 0, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with the given ragged axes (by default all) made dense."""
    shape = [sizes.padded(size) if axes is None or axis in axes else size for axis, size in enumerate(x.shape)]
    return x if tuple(shape) == x.shape else Tensor(FillPadding(fill), [x], x.dtype, shape)


def relabel(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` under a shape that differs only in what is ragged. Padding that becomes real holds zeros."""
    if x.shape == tuple(shape):
        return x
    changed = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return stretched(fill_padding(x, 0, changed), shape)


def as_shape(shape: ShapeLike) -> Shape:
    found = (shape,) if isinstance(shape, int | sizes.Poly) else tuple(shape)
    if any(isinstance(size, int) and size < 0 for size in found):
        raise ShapeError(f"a shape cannot hold a negative size: {sizes.describe(found)}")
    return found


def broadcast_shapes(shapes: Sequence[Shape], what: str) -> Shape:
    rank = max(map(len, shapes))
    joint: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            common = joint[axis] if size == 1 else size if joint[axis] == 1 else sizes.unify(joint[axis], size)
            if common is None:
                raise ShapeError(
                    f"{what} cannot combine {' and '.join(map(sizes.describe, shapes))}: on axis {axis - rank}, "
                    f"{sizes.describe_size(joint[axis])} is not {sizes.describe_size(size)}, and neither is 1"
                )
            joint[axis] = common
    return tuple(joint)


@functions
def broadcast_to(x: Operand, shape: ShapeLike) -> Tensor:
    """Repeat `x` along new leading axes and axes of size 1."""
    from engine.ops.ragged import with_room

    x, shape = as_tensor(x), with_room(as_shape(shape))
    joint = broadcast_shapes([x.shape, shape], "broadcast_to")
    if len(joint) > len(shape) or any(size == 1 != found for size, found in zip(shape, joint, strict=True)):
        raise ShapeError(f"broadcast_to cannot shrink {sizes.describe(x.shape)} to {sizes.describe(shape)}")
    return stretched(x, joint)


def _place_between_zeros(pieces: Sequence[tuple[Size, Tensor]], axis: int, whole: Size) -> Tensor:
    """An axis of size `whole` that holds each (start, piece), in order, and zeros elsewhere."""
    parts = []
    end: Size = 0
    first = pieces[0][1]
    for start, piece in [*pieces, (sizes.padded(whole), None)]:
        if start != end:
            parts.append(filled(0, first, replaced(first.shape, axis, start - end)))
        if piece is not None:
            parts.append(piece)
            end = start + sizes.padded(piece.shape[axis])
    return concatenated(parts, axis, whole)


def join_slice_gradients(terms: Sequence[Tensor]) -> list[Tensor]:
    """The same sum with fewer terms: gradients of slices that do not overlap become one concatenation."""
    kept: list[Tensor] = []
    by_axis: dict[int, dict[int, Tensor]] = {}
    for term in terms:
        if isinstance(term.op, Concat) and isinstance(term.shape[term.op.axis], int) and len(terms) > 1:
            axis, starts = term.op.axis, term.op.starts(term)
            taken = by_axis.setdefault(axis, {})
            pieces = {
                sizes.concrete(start, {}): part
                for start, part in zip(starts, term.operands, strict=True)
                if constant_value(part) != 0
            }
            if not any(_overlap(a, b, axis) for a in pieces.items() for b in taken.items()):
                taken.update(pieces)
                continue
        kept.append(term)
    for axis, taken in by_axis.items():
        if taken:
            ordered = [(start, taken[start]) for start in sorted(taken)]
            kept.append(_place_between_zeros(ordered, axis, terms[0].shape[axis]))
    return kept or [terms[0]]


def _overlap(a: tuple[int, Tensor], b: tuple[int, Tensor], axis: int) -> bool:
    a_end, b_end = (start + sizes.concrete(piece.shape[axis], {}) for start, piece in (a, b))
    return a[0] == b[0] or (a[0] < b_end and b[0] < a_end)
