"""Functions that rearrange elements. Along a ragged axis, each acts on the example's own length."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from engine.core import sizes
from engine.core.errors import EngineError, ShapeError
from engine.core.registry import functions
from engine.core.sizes import Size, describe
from engine.core.tensor import Axes, Operand, ShapeLike, Tensor, TensorLike
from engine.ops import index, ragged, views
from engine.ops.elementwise import where
from engine.ops.leaves import as_tensor
from engine.ops.pointwise import cast, common_dtype
from engine.ops.reduce import as_axes

_MAX_PARTS = 10_000  # each is a node of the graph


@functions
def reshape(x: Operand, shape: ShapeLike) -> Tensor:
    """The same elements under another shape; one size may be −1. Ragged axes and their batch must stay whole."""
    x = as_tensor(x)
    target = [shape] if isinstance(shape, int | sizes.Poly) else list(shape)
    problem = f"cannot reshape {describe(x.shape)} to {describe(target)}"
    # Axes that both shapes have cancel, which leaves only sizes that data can decide.
    given, asked = list(x.shape), [size for size in target if size != -1]
    for size in x.shape:
        if size in asked and size != 0:
            given.remove(size)
            asked.remove(size)
    elements, known = sizes.product(given), sizes.product(views.as_shape(asked))
    if target.count(-1) > 1:
        raise ShapeError(f"{problem}: only one size may be -1")
    if -1 in target:
        rest = sizes.divide_exactly(elements, known)
        if rest is None and not sizes.assume(f"{elements} is a multiple of {known}", elements, known):
            raise ShapeError(f"{problem}: {elements} does not divide by {known}")
        target[target.index(-1)] = elements // known if rest is None else rest
    elif sizes.unify(elements, known) is None:
        raise ShapeError(f"{problem}: {sizes.product(x.shape)} elements are not {sizes.product(target)}")

    def placed(shape: Sequence[Size], axis: int) -> tuple[Size, Size]:
        return sizes.product(shape[:axis]), shape[axis]

    after = [placed(target, axis) for axis in range(len(target))]
    for axis, size in enumerate(x.shape):
        if sizes.is_ragged(size):
            for kept in (axis, *ragged.parents(x.shape, axis)):
                if placed(x.shape, kept) not in after:
                    raise ShapeError(f"{problem}: {size} is ragged, so {x.shape[kept]} must stay an axis")
    return views.reshaped(x, target)


@functions
def flatten(x: Operand) -> Tensor:
    """Merge all axes but the first."""
    x = as_tensor(x)
    return reshape(x, [x.shape[x.axis(0)], sizes.product(x.shape[1:])])


@functions
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Reorder the axes; by default, reverse them."""
    x = as_tensor(x)
    order = range(x.ndim)[::-1] if axes is None else as_axes(x, axes)
    if len(order) != x.ndim:
        raise ShapeError(f"transpose needs every axis of {describe(x.shape)} once, but got {list(order)}")
    return views.transposed(x, order)


@functions
def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = as_tensor(x)
    order = list(range(x.ndim))
    first, second = x.axis(axis1), x.axis(axis2)
    order[first], order[second] = second, first
    return views.transposed(x, order)


@functions
def expand_dims(x: Operand, axis: int | Sequence[int]) -> Tensor:
    """Insert axes of size 1, at positions counted in the result."""
    x = as_tensor(x)
    added = [axis] if isinstance(axis, int) else axis
    rank = x.ndim + len(added)
    if any(not -rank <= one < rank for one in added) or len({one % rank for one in added}) < len(added):
        raise ShapeError(f"cannot insert axis {axis} into {describe(x.shape)}")
    kept = [position for position in range(rank) if position not in {one % rank for one in added}]
    return ragged.align(x, kept, rank)


@functions
def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Remove axes of size 1; by default, all of them."""
    x = as_tensor(x)
    axes = [one for one in as_axes(x, axis) if axis is not None or x.shape[one] == 1]
    if any(sizes.unify(x.shape[one], 1) is None for one in axes):
        raise ShapeError(f"cannot squeeze axis {axis} of {describe(x.shape)}: its size is not 1")
    return views.reshaped(x, [size for one, size in enumerate(x.shape) if one not in axes])


def _alike(tensors: Sequence[Operand], function: str, axis: int | None) -> list[Tensor]:
    """The tensors in one type, with one shape apart from `axis`."""
    if not tensors:
        raise EngineError(f"{function} needs at least one tensor")
    dtype = common_dtype(tensors)
    parts = [cast(tensor, dtype) for tensor in tensors]
    free = None if axis is None else parts[0].axis(axis)
    joint = list(parts[0].shape)
    for part in parts[1:]:
        problem = f"{function} cannot join {describe(parts[0].shape)} and {describe(part.shape)}"
        if part.ndim != len(joint):
            raise ShapeError(f"{problem}: they have different numbers of axes")
        for other, size in enumerate(part.shape):
            common = size if other == free else sizes.unify(joint[other], size)
            if common is None:
                raise ShapeError(f"{problem}: they differ on axis {other}")
            joint[other] = common
    return [
        views.stretched(part, joint if free is None else views.replaced(joint, free, part.shape[free]))
        for part in parts
    ]


def _join(parts: Sequence[Tensor], axis: int) -> Tensor:
    along = [part.shape[axis] for part in parts]
    if sum(map(sizes.is_ragged, along)) > 1:
        along = list(map(sizes.never_negative, along))  # or an empty row of one would take an element from another
    total: Size = sum(along)
    if not any(sizes.is_ragged(part.shape[axis]) for part in parts[:-1]):
        return views.concatenated(parts, axis, total)
    laid_out = views.concatenated(parts, axis, sizes.padded(total))
    if sizes.is_fixed(filled_up := sum(map(ragged.formula_of, along))):  # as by `time` and `10 - time`
        total = filled_up
    # Lay the padded parts end to end, then close the gaps: an element moves past the padding of each part before it.
    shape = views.replaced(parts[0].shape, axis, total)
    position = source = ragged.coordinates(shape, axis)
    end = as_tensor(0)
    for part in parts[:-1]:
        length = ragged.lengths(part.shape, axis)
        end = end + length
        source = source + where(position >= end, sizes.padded(part.shape[axis]) - length, 0)
    joined = index.gather_or_zero(laid_out, source, axis, total)
    if not sizes.is_fixed(total):
        return joined
    fits = end + ragged.lengths(parts[-1].shape, axis) == total
    return index.required(joined, fits, f"an example is longer than the {total} elements that concat fills it up to")


def _differing_lengths(parts: Sequence[Tensor], axis: int) -> int | None:
    """If `axis` runs over the examples of ragged batches that differ only in their lengths: the ragged axis."""
    found = {other for part in parts for other, size in enumerate(part.shape) if ragged.varies(size)}
    if len(found) != 1 or (other := found.pop()) <= axis or any(part.ndim != parts[0].ndim for part in parts):
        return None
    over = [ragged.parents(x.shape, other) == ({axis} if x.shape[axis] != 1 else set()) for x in parts]
    return other if all(over) and len({part.shape[other] for part in parts}) > 1 else None


def _join_batches(parts: Sequence[Tensor], axis: int, along: int) -> Tensor:
    """The examples of several batches, each with the length that it had `along` its ragged axis."""
    extent = functools.reduce(sizes.larger, (sizes.padded(part.shape[along]) for part in parts))
    padded, lengths = [], []
    for part in parts:
        x = views.fill_padding(part)
        margin = views.filled(0, x, views.replaced(x.shape, along, extent - x.shape[along]))
        padded.append(views.concatenated([x, margin], along, extent))
        lengths.append(views.reshaped(ragged.lengths(part.shape, along), [x.shape[axis]]))
    joined = concat(padded, axis)
    rows, identity = ragged.as_batch(joined.shape[axis]), tuple(part.shape[along] for part in parts)
    size = ragged.own_size(f"{identity[0]}'", extent, views.stretched(concat(lengths), [rows]), identity, 1)
    return views.stretched(joined, views.replaced(views.replaced(joined.shape, axis, rows), along, size))


@functions
def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    given = [x.read() for x in tensors if isinstance(x, TensorLike)]
    if given and len(given) == len(tensors) and (along := _differing_lengths(given, given[0].axis(axis))) is not None:
        return _join_batches(given, given[0].axis(axis), along)
    parts = _alike(tensors, "concat", axis)
    return parts[0] if len(parts) == 1 else ragged.with_lengths_following(parts, parts[0].axis(axis), _join)


@functions
def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return concat([expand_dims(part, axis) for part in _alike(tensors, "stack", None)], axis)


def _along(x: Tensor, axis: int, key: slice) -> Tensor:
    return x[(slice(None),) * axis + (key,)]


@functions
def split(x: Operand, sections: int | Sequence[Size], axis: int = 0) -> list[Tensor]:
    """Cut into so many equal parts, or at a list of positions."""
    x = as_tensor(x)
    axis = x.axis(axis)
    size = x.shape[axis]
    if not isinstance(sections, int):
        return [_along(x, axis, slice(start, stop)) for start, stop in pairwise([0, *sections, None])]
    if sections > _MAX_PARTS:
        raise EngineError(f"split gives at most {_MAX_PARTS:,} parts, but {sections:,} were asked for")
    if (part := sizes.equal_part(size, sections)) is None:
        raise ShapeError(f"cannot split axis {axis} of {describe(x.shape)} into {sections} equal parts")
    if sizes.is_fixed(size):
        return [views.sliced(x, axis, part * one, part) for one in range(sections)]
    return [_along(x, axis, slice(part * one, part * (one + 1))) for one in range(sections)]


@functions
def flip(x: Operand, axis: Axes = None) -> Tensor:
    """Reverse the order of elements along some axes."""
    x = as_tensor(x)
    for one in as_axes(x, axis):
        x = _along(x, one, slice(None, None, -1))
    return x


@functions
def pad(
    x: Operand,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: Literal["constant", "edge", "reflect"] = "constant",
    constant_values: float = 0,
) -> Tensor:
    """Add elements around `x`. `pad_width` is a number, one `[before, after]`, or such a pair for every axis."""
    x = as_tensor(x)
    given: list[int | Sequence[int]] = [pad_width, pad_width] if isinstance(pad_width, int) else list(pad_width)
    flat = [width for width in given if isinstance(width, int)]
    pairs = [flat] * x.ndim if flat else [list(pair) for pair in given if not isinstance(pair, int)]
    if len(flat) not in (0, len(given)) or [*map(len, pairs)] != [2] * x.ndim or min([0, *map(min, pairs)]) < 0:
        raise ShapeError(f"pad needs a [before, after] of 0 or more for each axis of {describe(x.shape)}")
    for axis, (before, after) in enumerate(pairs):
        if not before + after:
            continue
        if mode == "constant":
            x = concat(views.between_margins(x, axis, before, after, constant_values), axis)
            continue
        size = x.shape[axis] + before + after
        last = ragged.lengths(x.shape, axis) - 1
        source = ragged.coordinates(views.replaced(x.shape, axis, size), axis) - before
        if mode == "reflect":
            source = source % where(last > 0, 2 * last, 1)
            source = where(source > last, 2 * last - source, source)
        x = index.gather_or_zero(x, where(source < 0, 0, where(source > last, last, source)), axis, size)
    return x


@functions
def tile(x: Operand, reps: ShapeLike) -> Tensor:
    """Repeat the whole tensor so many times along each axis."""
    x, counts = as_tensor(x), views.as_shape(reps)
    x = views.reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        size = x.shape[axis]
        if size == 1:
            x = views.stretched(x, views.replaced(x.shape, axis, count))
        elif isinstance(count, int) and count > 0 and any(map(sizes.is_ragged, x.shape)):
            if count > _MAX_PARTS:
                raise EngineError(f"tile repeats a ragged tensor at most {_MAX_PARTS:,} times, but got {count:,}")
            x = concat([x] * count, axis)
        else:
            spread = views.stretched(expand_dims(x, axis), views.replaced(x.shape, axis, count, size))
            x = reshape(spread, views.replaced(x.shape, axis, count * size))
    return x


def _diagonal(x: Tensor) -> Tensor:
    """Which diagonal each element of the last two axes lies on."""
    return ragged.coordinates(x.shape, x.axis(-1)) - ragged.coordinates(x.shape, x.axis(-2))


@functions
def tril(x: Operand, k: int = 0) -> Tensor:
    """Zero the elements above diagonal `k` of the last two axes."""
    x = as_tensor(x)
    return where(_diagonal(x) <= k, x, cast(0, x.dtype))


@functions
def triu(x: Operand, k: int = 0) -> Tensor:
    """Zero the elements below diagonal `k` of the last two axes."""
    x = as_tensor(x)
    return where(_diagonal(x) >= k, x, cast(0, x.dtype))
