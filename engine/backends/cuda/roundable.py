"""Finds the symbols of a dense graph that may be rounded up.

That needs each node's exact elements to stay in a corner of its larger array, and to follow from its operands' corners.
"""

from collections.abc import Iterable, Sequence, Set

from engine.compiler.passes.tile_attention import TiledAttention
from engine.core import graph, sizes
from engine.core.sizes import Call, Size, Symbol
from engine.core.tensor import Tensor
from engine.nn.spanning_tree import SpanningTree
from engine.ops import index, views
from engine.ops.contraction import Contract
from engine.ops.host import Order
from engine.ops.leaves import Input, Iota, SizeValue
from engine.ops.loop import Argument, Scan
from engine.ops.pointwise import Pointwise
from engine.ops.reduce import Reduce
from engine.ops.tree_loop import TreeScan
from engine.ops.windows import Overlap, Windows

# These keep corners, once the padding that they would mix in is masked.
_KEEP_CORNERS = (
    *(Input, Iota, SizeValue, Argument, graph.Result, Pointwise, views.Broadcast, views.Transpose, Windows),
    *(Reduce, Contract, Overlap, Scan, TiledAttention, Order, SpanningTree),
    *(index.CheckIndex, index.Gather, index.Scatter, index.ScatterMax),
)


def symbols_in(found: Iterable[Size]) -> set[Symbol]:
    return {atom for size in found for atom in sizes.leaves(size) if isinstance(atom, Symbol)}


def sizes_of(node: Tensor) -> Sequence[Size]:
    """Those in its shape, and any that its operator holds."""
    match node.op:
        case SizeValue(size) | index.CheckIndex(size) | views.Slice(start=size) | Scan(length=size):
            return (*node.shape, size)
    return node.shape


def roundable_symbols(nodes: Sequence[Tensor]) -> set[Symbol]:
    if any(isinstance(node.op, TreeScan) for node in nodes):  # its plan follows the shape of each batch's trees
        return set()
    found = {size for node in nodes for size in sizes_of(node)}
    symbols = symbols_in(found) - symbols_in(size for size in found if not _never_shrinks(size))
    while exact := symbols & symbols_in(size for node in nodes for size in _needed_exactly(node, symbols)):
        symbols -= exact
    return symbols


def trailing_fill(parts: Sequence[Tensor]) -> float | None:
    """The number in every element of the parts, if there is one."""
    values = set(map(views.constant_value, parts))
    return values.pop() if len(values) == 1 else None


def _never_shrinks(size: Size) -> bool:
    """Whether it cannot fall when a symbol grows, as `512 - time` and `time % 2` can."""

    def grows(atom: sizes.Atom) -> bool:
        if not isinstance(atom, Call):
            return True
        return _never_shrinks(atom.left) and (
            isinstance(atom.right, int) if atom.function == "//" else _never_shrinks(atom.right)
        )

    return all(factor > 0 and all(map(grows, atoms)) for atoms, factor in sizes.terms(size).items() if atoms)


def _needed_exactly(node: Tensor, rounded: Set[Symbol]) -> Iterable[Size]:
    match node.op:
        case views.Reshape():
            # An axis may be regrouped only with the fixed ones after it, which leaves its span in memory as it was.
            before, after = (_spans(x.shape, rounded) for x in (node.operands[0], node))
            return [size for span, size in (before | after).items() if (span in before) != (span in after)]
        case views.Slice(axis, start):
            size, whole = node.shape[axis], node.operands[0].shape[axis]
            always_fits = isinstance(size, int) or sizes.lower_bound(whole - start - size) >= 0
            return [start] if always_fits else [start, size, whole]
        case views.Concat(axis):
            # A larger part would move those after it, unless they hold one number, which its padding can hold too.
            parts = node.operands
            return [x.shape[axis] for at, x in enumerate(parts[:-1]) if trailing_fill(parts[at + 1 :]) is None]
    return [] if isinstance(node.op, _KEEP_CORNERS) else [size for x in (node, *node.operands) for size in x.shape]


def _spans(shape: Sequence[Size], rounded: Set[Symbol]) -> dict[Size, Size]:
    """The rounded sizes in a shape, each under the number of elements from its axis on."""
    return {sizes.product(shape[at:]): size for at, size in enumerate(shape) if rounded & symbols_in([size])}
