"""Rounds sizes up to a few buckets, so that batches of similar shapes share one plan and its CUDA graphs.

In the rewritten graph a symbol stands for its bucket, and the exact size is an input. The exact elements of every value
are a corner of its array. The rest may hold anything, and is masked wherever it would reach that corner. Inputs and
outputs keep their exact layout, at the start of their buffers.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import reduce

import numpy as np

from engine.backends.base import Bindings
from engine.backends.cuda.launches import power_of_two
from engine.backends.cuda.roundable import roundable_symbols, sizes_of, symbols_in, trailing_fill
from engine.compiler.passes.simplify import simplify
from engine.core import graph, sizes
from engine.core.computation import Computation
from engine.core.sizes import Size, Symbol
from engine.core.tensor import INT32, Array, Mixing, Tensor
from engine.ops import index, ragged, views
from engine.ops.elementwise import logical_and, maximum, where
from engine.ops.host import Host
from engine.ops.leaves import Input, SizeValue, as_tensor, constant, iota, placeholder
from engine.ops.loop import Scan
from engine.ops.windows import Overlap


def bucket(size: int) -> int:
    """Powers of two up to 8, multiples of 8 up to 64, and then four steps to each doubling: 80, 96, 112, 128, 160."""
    ceiling = power_of_two(size)
    step = max(ceiling // 8, min(ceiling, 8))
    return -(-size // step) * step


def _key(symbol: Symbol) -> str:
    return f"{symbol}.exact"


class Buckets:
    """A dense computation, rewritten to run at any sizes from the exact ones up."""

    def __init__(self, computation: Computation) -> None:
        nodes = graph.every_node(computation.roots())
        shapes = [*map(sizes_of, nodes), *(update.variable.shape for update in computation.updates)]
        self._symbols = symbols_in(size for shape in shapes for size in shape)
        # Where examples all have one shape, `batch` takes few values, and is not worth its masks.
        self.rounded = set() if self._symbols == symbols_in([sizes.BATCH]) else roundable_symbols(nodes)
        self.computation = _Padder(self.rounded).rewritten(computation) if self.rounded else computation

    def bindings(self, exact: Bindings) -> Bindings:
        """The sizes to plan for. One that only an unused input has must not tell plans apart."""
        if not self.rounded:
            return exact
        used = {symbol: size for symbol, size in exact.items() if symbol in self._symbols}
        return used | {symbol: bucket(exact[symbol]) for symbol in self.rounded}

    def feeds(self, exact: Bindings) -> dict[str, Array]:
        return {_key(symbol): np.array(exact[symbol], INT32) for symbol in self.rounded}


class _Padder(graph.Rewriter):
    def __init__(self, rounded: Set[Symbol]) -> None:
        super().__init__(self._padded)
        self._inputs = {symbol: placeholder(_key(symbol), (), INT32) for symbol in rounded}

    def rewritten(self, computation: Computation) -> Computation:
        found = computation.through(self)
        outputs = [self._laid_out(x, is_input=False) for x in found.outputs]
        # A kernel skips a negative row.
        updates = [
            one if one.rows is None else replace(one, rows=self._masked(one.rows, Mixing((0,), -1)))
            for one in found.updates
        ]
        return Computation(outputs, updates).through(simplify)

    def _is_rounded(self, size: Size) -> bool:
        return not self._inputs.keys().isdisjoint(sizes.leaves(size))

    def _exact(self, size: Size) -> Tensor:
        return ragged.size_value(size, given=self._inputs)

    def _masked(self, x: Tensor, mixing: Mixing | None, others: Sequence[Tensor] = ()) -> Tensor:
        if mixing is None:
            return x
        axes = [axis for axis in mixing.axes if self._is_rounded(x.shape[axis])]
        conditions = [*others, *(ragged.coordinates(x.shape, axis) < self._exact(x.shape[axis]) for axis in axes)]
        return where(reduce(logical_and, conditions), x, constant(mixing.fill, x.dtype)) if conditions else x

    def _is_live(self, scan: Scan) -> Tensor:
        return scan.position < self._exact(scan.length)

    def _padded(self, old: Tensor, new: Tensor) -> Tensor:
        match new.op:
            case Input():
                return self._laid_out(new, is_input=True)
            case SizeValue(size) if self._is_rounded(size):
                return self._exact(size)
            case Scan() as op if self._is_rounded(op.length):
                following = (where(self._is_live(op), *pair) for pair in zip(op.next, op.states, strict=True))
                summed = (where(self._is_live(op), x, constant(0, x.dtype)) for x in op.summed)
                sequences, initial, _ = op.split_operands(new)
                return replace(op, next=tuple(following), summed=tuple(summed)).close(sequences, initial)
            case Scan():
                return new
        # The steps that a scan has gained may hold anything too, so indices and the host must be kept from them.
        scans = [scan.op for scan in self.enclosing if isinstance(scan.op, Scan) and self._is_rounded(scan.op.length)]
        operands = []
        for x, mixing in zip(new.operands, _mixings(new), strict=True):
            is_guarded = mixing is not None and (x.dtype.kind == "i" or isinstance(new.op, Host))
            steps = [self._is_live(scan) for scan in scans if is_guarded and scan.varies(x)]
            operands.append(self._masked(x, mixing, steps))
        if isinstance(new.op, index.CheckIndex) and self._is_rounded(new.op.size):
            operands.append(self._exact(new.op.size))
        return graph.with_operands(new, operands)

    def _laid_out(self, x: Tensor, is_input: bool) -> Tensor:
        """Spreads an input from its exact layout into its corner, or packs an output's corner into that layout."""
        rank = 1 + max((axis for axis, size in enumerate(x.shape) if self._is_rounded(size)), default=0)
        if sum(size != 1 for size in x.shape[:rank]) < 2:
            return x
        exact = [maximum(self._exact(size), 1) for size in x.shape[:rank]]
        padded = [maximum(ragged.size_value(size), 1) for size in x.shape[:rank]]
        count = sizes.product(x.shape[:rank])
        rest, source, stride = iota(count), as_tensor(0), as_tensor(1)
        after, before = (padded, exact) if is_input else (exact, padded)
        for new, old in zip(reversed(after), reversed(before), strict=True):
            rest, source, stride = rest // new, source + rest % new * stride, stride * old
        rows = views.reshaped(x, (count, *x.shape[rank:]))
        return views.reshaped(index.gather(rows, source, 0), x.shape)


def _mixings(node: Tensor) -> Sequence[Mixing | None]:
    """Overlaps and concatenations name none of their own, since their axes are never ragged in a dense graph."""
    match node.op:
        case Overlap(sliding):
            return [Mixing(tuple(range(1, 1 + 2 * len(sliding.strides))))]
        case views.Concat(axis):
            fills = [trailing_fill(node.operands[at + 1 :]) for at in range(len(node.operands))]
            return [None if fill is None else Mixing((axis,), fill) for fill in fills]
    return node.op.mixes(node)
