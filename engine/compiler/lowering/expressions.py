"""Builds the expression for one element of a node. Views become index arithmetic, and pointwise ops are inlined."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from engine.compiler.lowering import ir
from engine.compiler.lowering.liveness import Limit
from engine.core import sizes
from engine.core.sizes import Shape, Size
from engine.core.tensor import BOOL, DType, Tensor
from engine.ops import elementwise, views
from engine.ops.index import CheckIndex, Gather
from engine.ops.leaves import Constant, Iota, SizeValue
from engine.ops.pointwise import Pointwise
from engine.ops.reduce import Reduce

E = TypeVar("E", bound=ir.Expression)


def counters(shape: Sequence[Size]) -> tuple[Shape, list[Size]]:
    """The loop domain for a shape, and the coordinates of an element in terms of its counters."""
    domain = tuple(size for size in shape if size != 1)
    positions = iter(range(len(domain)))
    return domain, [0 if size == 1 else ir.axis(next(positions)) for size in shape]


class Expressions:
    """Interns expressions, which eliminates the common subexpressions of a kernel."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self._lengths: dict[str, ir.Buffer] = {}
        self._gathered: dict[ir.Expression, Size] = {}

    def make(self, kind: type[E], dtype: DType, operands: Sequence[ir.Expression], *details: Any) -> E:
        axes = frozenset[int]().union(*(operand.axes for operand in operands))
        if kind in (ir.Load, ir.Index):
            axes = ir.axes_in(details[-1])
        key = (kind, dtype, *operands, *(map(repr, details) if kind is ir.Number else details))
        made: E = self._made.setdefault(key, kind(dtype, tuple(operands), axes, *details))
        return made

    def number(self, value: float, dtype: DType) -> ir.Expression:
        return self.make(ir.Number, dtype, (), value)

    def index(self, size: Size, dtype: DType) -> ir.Expression:
        return self.make(ir.Index, dtype, ir.gathered_in(size), size)

    def load(self, stored: ir.Strided, index: Sequence[Size]) -> ir.Expression:
        offset = stored.at(index)
        return self.make(ir.Load, stored.buffer.dtype, ir.gathered_in(offset), stored.buffer, offset)

    def within(self, limit: Limit) -> ir.Expression:
        lengths = self._lengths.setdefault(limit.key, limit.lengths)
        sides = [self.index(limit.counter, lengths.dtype), self.make(ir.Load, lengths.dtype, (), lengths, limit.offset)]
        return self.make(ir.Apply, BOOL, sides, elementwise.LESS)

    def fold(self, op: Pointwise, dtype: DType, values: Iterable[ir.Expression]) -> ir.Expression:
        return functools.reduce(lambda a, b: self.make(ir.Apply, dtype, [a, b], op), values)

    def as_index(self, value: ir.Expression) -> Size:
        return self._gathered.setdefault(value, sizes.of(ir.Gathered(f"#g{len(self._gathered)}", value=value)))


@dataclass
class ElementBuilder:
    """Builds the expressions of one statement. `store` materializes a node that cannot be inlined."""

    expressions: Expressions
    storage: Mapping[Tensor, ir.Strided]
    positions: Mapping[Tensor, Size]
    store: Callable[[Tensor], ir.Strided]
    _known: dict[Hashable, ir.Expression] = field(default_factory=dict)

    def at(self, node: Tensor, index: Sequence[Size]) -> ir.Expression:
        key = (id(node), *index)
        if key not in self._known:
            self._known[key] = self._compute(node, index)
        return self._known[key]

    def _compute(self, node: Tensor, index: Sequence[Size]) -> ir.Expression:
        expressions = self.expressions
        if node in self.storage:
            return expressions.load(self.storage[node], index)
        if node in self.positions:
            return expressions.index(self.positions[node], node.dtype)
        match node.op:
            case Constant(value):
                return expressions.number(value, node.dtype)
            case Iota():
                return expressions.index(index[0], node.dtype)
            case SizeValue(size):
                return expressions.index(size, node.dtype)
            case Pointwise() as op:
                return expressions.make(ir.Apply, node.dtype, [self.at(x, index) for x in node.operands], op)
            case CheckIndex(size):
                operands = [self.at(node.operands[0], index), *(self.at(x, []) for x in node.operands[1:])]
                size = expressions.as_index(operands[1]) if len(operands) > 1 else size
                return expressions.make(ir.Check, node.dtype, operands, size, node.origin)
            case Reduce(combine, axes):
                (x,) = node.operands
                choices = [range(sizes.concrete(n, {})) if at in axes else [index[at]] for at, n in enumerate(x.shape)]
                return expressions.fold(combine, node.dtype, [self.at(x, at) for at in itertools.product(*choices)])
            case Gather(shared):
                x, ids = node.operands
                picked = expressions.as_index(self.at(ids, index[: ids.ndim]))
                return self.at(x, [*index[:shared], picked, *index[ids.ndim :]])
            case views.Reshape() as op if op.groups(node) is None:
                return expressions.load(self.store(node), index)
            case views.View() as op:
                return self.at(node.operands[0], op.source(node, index))
        raise AssertionError(f"{node} was neither stored nor can be inlined")
