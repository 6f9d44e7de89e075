"""Lengths and masks of ragged axes, as tensors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce

from engine.core import sizes
from engine.core.errors import ShapeError
from engine.core.sizes import Ragged, Shape, Size, Symbol
from engine.core.tensor import INT32, Tensor, parent_axes
from engine.ops import elementwise, views
from engine.ops.leaves import Literal, SizeValue, as_tensor, iota

_FUNCTIONS = {"//": elementwise.floor_divide, "max": elementwise.maximum, "min": elementwise.minimum}


def align(x: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    """Put the axes of `x` at the given positions among `rank` axes, the others of size 1."""
    x = views.transposed(x, sorted(range(x.ndim), key=lambda axis: axes[axis]))
    found = dict(zip(sorted(axes), x.shape, strict=True))
    return views.reshaped(x, [found.get(axis, 1) for axis in range(rank)])


def coordinates(shape: Sequence[Size], axis: int) -> Tensor:
    """Each element's position along one axis, broadcastable to `shape`."""
    return align(iota(shape[axis]), [axis], len(shape))


def size_value(
    size: Size, within: Sequence[Size] | None = None, given: Mapping[Symbol, Tensor] | None = None
) -> Tensor:
    """A size as an int32 tensor: per example if it is ragged, and then broadcastable to the shape `within`.

    A symbol has the value that it is bound to, unless it is `given` another.
    """

    def leaf(atom: Symbol | Ragged) -> Tensor:
        if isinstance(atom, Symbol):
            if given and atom in given:
                return given[atom]
            value = Tensor(SizeValue(sizes.of(atom)), (), INT32, ())
            value.loops = frozenset(atom.loops)
            return value
        if within is None:
            return atom.lengths
        parents = parent_axes(atom, within)
        if parents is None:
            raise ShapeError(f"{atom} differs between examples, so it cannot index {sizes.describe(within)}")
        return align(atom.lengths, parents, len(within))

    return as_tensor(sizes.fold(size, leaf, _FUNCTIONS))


def lengths(shape: Sequence[Size], axis: int) -> Tensor:
    """How many elements are real along an axis, broadcastable to `shape`."""
    found = size_value(shape[axis], shape)
    # Only a ragged size can fall below zero: `time - 1`, for an empty row.
    return elementwise.maximum(found, 0) if sizes.is_ragged(shape[axis]) else found


def parents(shape: Sequence[Size], axis: int) -> set[int]:
    """The axes that the length of `axis` varies over."""
    return {parent for atom in sizes.ragged_atoms(shape[axis]) for parent in parent_axes(atom, shape) or ()}


def exposed_axes(shape: Sequence[Size], mixed: Sequence[int]) -> list[int]:
    """The ragged axes whose padding would meet real elements if the `mixed` axes were, say, summed over."""
    return [
        axis
        for axis, size in enumerate(shape)
        if sizes.is_ragged(size) and (axis in mixed or not parents(shape, axis).isdisjoint(mixed))
    ]


def mask(x: Tensor) -> Tensor:
    axes = [axis for axis, size in enumerate(x.shape) if sizes.is_ragged(size)]
    if not axes:
        return views.stretched(as_tensor(True), x.shape[:2])
    shape = x.shape[: max([*axes, *(parent for axis in axes for parent in parents(x.shape, axis))]) + 1]
    real = reduce(elementwise.logical_and, [coordinates(shape, axis) < lengths(shape, axis) for axis in axes])
    return views.stretched(real, shape)


def _structure(x: Tensor) -> Hashable:
    """Equal for tensors that are computed in the same way from equal values."""
    return x.op.array.tobytes() if isinstance(x.op, Literal) else x.op, x.shape, tuple(map(_structure, x.operands))


def own_size(name: str, extent: Size, found: Tensor, identity: Hashable, least: int) -> Size:
    """A ragged size with the given lengths, whose axes of size 1 are no parents."""
    found = views.reshaped(found, [size for size in found.shape if size != 1])
    return sizes.of(Ragged(name, extent, identity, found, least))


def renamed(shape: Sequence[Size], axis: int, extent: Size) -> Size:
    """The size of an axis as a single atom, `time'`, padded to `extent`."""
    size = shape[axis]
    return own_size(f"{sizes.ragged_atoms(size)[0]}'", extent, lengths(shape, axis), size, least=0)


def with_room(shape: Shape) -> Shape:
    """A shape that is asked for. An axis that is longest in short examples becomes an atom with room for them."""
    return tuple(
        renamed(shape, axis, sizes.largest(size)) if sizes.falls(size) else size for axis, size in enumerate(shape)
    )


def formula_of(size: Size) -> Size:
    """What `renamed` made a size from."""
    atom = sizes.as_atom(size)
    return atom.identity if isinstance(atom, Ragged) and isinstance(atom.identity, sizes.Poly) else size


def as_batch(size: Size) -> Size:
    """A fixed number of examples, as a size of its own.

    Lengths find their parents by size, so four examples must not look like four features.
    """
    return own_size(f"batch={size}", size, as_tensor(size), size, 1) if size != 1 and sizes.is_fixed(size) else size


def varies(size: Size) -> bool:
    """Whether an axis may hold padding. One from `as_batch` is ragged only in name."""
    return any(views.constant_value(atom.lengths) != atom.extent for atom in sizes.ragged_atoms(size))


def _lengths_over(shape: Shape, axis: int, kept: Sequence[int]) -> Tensor:
    """The lengths of an axis, over the `kept` axes. Those of a dense axis, as in a constant, are all alike."""
    spread = views.broadcast_to(lengths(shape, axis), [size if at in kept else 1 for at, size in enumerate(shape)])
    return views.reshaped(spread, [shape[at] for at in kept])


def with_lengths_following(
    operands: Sequence[Tensor], axis: int, move: Callable[[Sequence[Tensor], int], Tensor]
) -> Tensor:
    """Apply `move(operands, axis)`, which picks or reorders along an axis, to dependent lengths as well.

    Picking examples from a batch of sentences must pick their lengths too.
    """
    shape = operands[0].shape
    children = [child for child in range(len(shape)) if axis in parents(shape, child)]
    if not children:
        return move(operands, axis)
    moved = move([views.fill_padding(x, 0, children) for x in operands], axis)
    gained = moved.ndim - len(shape)
    picked = [as_batch(size) for size in moved.shape[axis : axis + gained + 1]]
    final = [*moved.shape[:axis], *picked, *moved.shape[axis + gained + 1 :]]
    for child in children:
        kept = sorted(parents(shape, child))
        if not set(kept).isdisjoint(children):
            raise ShapeError(f"cannot index {shape[axis]} in {sizes.describe(shape)}: reduce {shape[child]} first")
        per_operand = [_lengths_over(x.shape, child, kept) for x in operands]
        new = views.stretched(
            move(per_operand, kept.index(axis)), views.replaced(per_operand[0].shape, kept.index(axis), *picked)
        )
        final[child + gained if child > axis else child] = own_size(
            f"{shape[child]}'",
            sizes.padded(shape[child]),
            new,
            _structure(new),
            int(sizes.lower_bound(shape[child]) >= 1),
        )
    return views.stretched(moved, final)
