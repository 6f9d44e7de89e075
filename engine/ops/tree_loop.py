"""The primitive of a tree scan: a loop over the steps of a schedule. Its gradient runs the other way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from engine.autodiff import total
from engine.core import graph, sizes
from engine.core.sizes import Shape, Size
from engine.core.tensor import INT32, Gradients, Tensor
from engine.ops import index, ragged, views
from engine.ops.contraction import Contract, contract
from engine.ops.elementwise import ADD, DIVIDE, MULTIPLY, WHERE
from engine.ops.leaves import iota
from engine.ops.loop import Scan, argument
from engine.ops.reduce import SUM, Reduce
from engine.ops.tree_levels import Schedule


@dataclass(eq=False)
class Levels:
    """A schedule as a graph sees it: its tables, and the part of them that belongs to the current step.

    A step's value is *per node*, [nodes, *rest], or *per edge*, [nodes, child, *rest], with a `rest` that is the same
    at every step. Those of all steps make a node table or an edge table, [rows, *rest].
    """

    parent: Tensor
    schedule: Schedule = field(default_factory=Schedule)

    def __post_init__(self) -> None:
        self.links = self.schedule.links(self.parent)
        self.nodes, self.leaves, self.width, self.first_node, self.first_edge = map(sizes.of, self.schedule.step_sizes)
        self.rows = ragged.size_value(self.first_node) + iota(self.nodes)
        counts = index.gather(self.links.child_count, self.rows, 0)
        self.child = sizes.of(sizes.Ragged("child", self.width, self.schedule, counts, least=0))
        self.own_edges = index.gather(self.links.own_edge, self.rows, 0)
        places = views.reshaped(iota(self.nodes), (self.nodes, 1)) * self.width + iota(self.width)
        self._children = index.gather(self.links.children, places + self.first_edge, 0)

    def rank(self, shape: Shape) -> int:
        """How many leading axes a step's value has: 1 if it is per node, 2 if per edge, and 0 if it fits no table."""
        for leading in ((self.nodes, self.width), (self.nodes,)):
            rank = len(leading)
            if sizes.padded_shape(shape[:rank]) == leading and all(map(sizes.is_fixed, shape[rank:])):
                return rank
        return 0

    def table_shape(self, shape: Shape) -> Shape:
        rank = self.rank(shape)
        return (self.schedule.total("node_rows" if rank == 1 else "edge_rows"), *shape[rank:])

    def neighbours(self, table: Tensor) -> Tensor:
        """From a node table, the rows of the nodes' children. From an edge table, those that their parents wrote."""
        is_per_node = table.shape[0] == self.schedule.total("node_rows")
        return index.gather(table, self._children if is_per_node else self.own_edges, 0)

    def neighbours_shape(self, shape: Shape) -> Shape:
        """The shape in which a step's values are read by the nodes at the other end of their edges."""
        rank = self.rank(shape)
        return (*(self.nodes, self.width)[: 3 - rank], *shape[rank:])

    def zero_at_leaves(self, order: Iterable[Tensor]) -> set[Tensor]:
        """Among nodes in topological order, those that are zero without children, as `sum(h, 1)` and `h[:, 0]` are."""
        zeros: set[Tensor] = set()
        for node in order:
            op, given = node.op, [x in zeros or self.child in x.shape for x in node.operands]
            if op is WHERE:
                is_zero = all(given[1:])
            elif op is DIVIDE or isinstance(op, index.Gather) or (isinstance(op, Reduce) and op.combine is SUM):
                is_zero = given[0]
            elif op is MULTIPLY or isinstance(op, Contract):
                is_zero = any(given)
            else:
                is_zero = all(given) and (op is ADD or isinstance(op, views.View | views.Concat))
            if is_zero or views.constant_value(node) == 0:
                zeros.add(node)
        return zeros

    def without_leaves(self, table: Tensor) -> Tensor:
        """The rows from the last leaf's on."""
        is_per_node = table.shape[0] == self.schedule.total("node_rows")
        count = self.schedule.total("inner_node_rows" if is_per_node else "inner_edge_rows")
        return views.sliced(table, 0, table.shape[0] - count, count)

    def packed(self, x: Tensor) -> Tensor:
        """The node table of values that are laid out like the batch."""
        dense, rank = views.fill_padding(x), self.parent.ndim
        flat = views.reshaped(dense, (sizes.product(dense.shape[:rank]), *dense.shape[rank:]))
        return index.gather(flat, self.links.source, 0)

    def unpacked(self, table: Tensor) -> Tensor:
        """A table laid out like the batch. An edge's row goes to its child."""
        rows = self.links.row
        if table.shape[0] == self.schedule.total("edge_rows"):
            rows = index.gather(self.links.own_edge, rows, 0)
        return index.gather(table, views.stretched(rows, self.parent.shape), 0)


@dataclass(frozen=True, eq=False)
class TreeScan(Scan):
    """A scan whose steps differ in size. Its sequences and stacked results are dense tables; see `Levels`.

    A state is the whole table of its `next` values, of which the body reads the `neighbours` that earlier steps wrote.
    Its initial value is zero, and its final value is that table. All the scans of one schedule share their `loop`, so a
    gradient's body may hold nodes of the forward body, and recompute them.
    """

    levels: Levels = field(kw_only=True)
    name = "tree_scan"

    @staticmethod
    def over(levels: Levels, reverse: bool) -> TreeScan:
        """An empty loop, to be filled in by `run`."""
        loop = levels.schedule.loop
        return TreeScan(loop, levels.schedule.total("steps"), (), reverse, argument(loop, INT32, ()), levels=levels)

    def stacked_shape(self, step_value: Tensor) -> Shape:
        return self.levels.table_shape(step_value.shape)

    def first_row(self, step_value: Tensor) -> Size:
        """Where a step's value starts in its table."""
        return self.levels.first_node if self.levels.rank(step_value.shape) == 1 else self.levels.first_edge

    def run(
        self,
        slices: Mapping[Tensor, Tensor],
        states: Mapping[Tensor, Tensor],
        stacked: Sequence[Tensor],
        summed: Sequence[Tensor] = (),
    ) -> tuple[dict[Tensor, Tensor], list[Tensor]]:
        """The table of each next state and stacked value, and the totals. The mappings are by argument."""
        following = tuple(states.values())
        others = tuple(x for x in dict.fromkeys(stacked) if x not in set(following))
        op = replace(
            self, slices=tuple(slices), states=tuple(states), next=following, stacked=others, summed=tuple(summed)
        )
        finals, stacks, totals = op.results(op.close(list(slices.values()), [views.filled(0, x) for x in states]))
        return dict(zip((*following, *others), (*finals, *stacks), strict=True)), totals

    def gradient(self, node: Tensor, upstream: Mapping[int, Tensor], wanted: Sequence[bool]) -> Gradients:
        return _Backward(self, node).gradients(upstream, wanted)


class _Backward:
    """Builds the scan that runs the other way. Its states are the gradients of what the forward steps read."""

    def __init__(self, forward: TreeScan, node: Tensor) -> None:
        self.forward, self.levels = forward, forward.levels
        self.sequences, self.initial, self.captured = forward.split_operands(node)
        self.slices = dict(zip(forward.slices, self.sequences, strict=True))  # argument -> its table

    def _slice_of(self, table: Tensor, like: Tensor) -> Tensor:
        found = argument(self.forward.loop, like.dtype, sizes.padded_shape(like.shape))
        self.slices[found] = table
        return views.stretched(found, like.shape)

    def gradients(self, upstream: Mapping[int, Tensor], wanted: Sequence[bool]) -> Gradients:
        forward, levels = self.forward, self.levels
        carried = {
            at: argument(forward.loop, x.dtype, levels.table_shape(levels.neighbours_shape(x.shape)))
            for at, x in enumerate(forward.next)
            if x.is_float
        }
        seeds = [(forward.next[at], levels.neighbours(table)) for at, table in carried.items()]
        for at, value in enumerate(forward.outputs):
            if at in upstream:
                is_table = at < len(forward.next) + len(forward.stacked)
                seeds.append((value, self._slice_of(upstream[at], value) if is_table else upstream[at]))

        sources, parts = forward.step_gradients(seeds, self.captured, wanted)
        first_state, first_captured = len(forward.slices), len(forward.slices) + len(forward.states)

        following = []
        for at in carried:  # a state is only ever gathered from, so each term scatters the gradient of its neighbours
            like = views.filled(0, forward.next[at], levels.neighbours_shape(forward.next[at].shape))
            following.append(total([term.operands[0] for term in parts.pop(first_state + at)], like))
        of_slices = {at: total(terms, sources[at]) for at, terms in parts.items() if at < first_state and terms}
        terms = [(at, term) for at, found in parts.items() if at >= first_captured for term in found]
        deferred = [(at, term) for at, term in terms if self._can_wait(term)]
        summed = [(at, term) for at, term in terms if not self._can_wait(term)]
        factors = {x: views.fill_padding(x) for _, term in deferred for x in term.operands}

        stacked = [*of_slices.values(), *factors.values()]
        outputs = [*following, *stacked, *(term for _, term in summed)]
        # An upstream gradient may come from the forward loop, whose body must stay as it is in there.
        known = {x: x for x in (*self.captured, *upstream.values())} | self._forward_values(outputs)
        renewed = dict(zip(outputs, graph.substitute(outputs, known), strict=True))
        tables, totals = replace(forward, reverse=not forward.reverse).run(
            self.slices,
            {table: renewed[x] for table, x in zip(carried.values(), following, strict=True)},
            [renewed[x] for x in stacked],
            [renewed[term] for _, term in summed],
        )

        found = [(at, tables[renewed[x]]) for at, x in of_slices.items()]
        found += [(at, value) for (at, _), value in zip(summed, totals, strict=True)]
        found += [
            (at, self._summed(term, [tables[renewed[factors[x]]] for x in term.operands])) for at, term in deferred
        ]
        by_source = [[value for own, value in found if own == at] for at in range(len(sources))]
        return [total(values, source) if values else None for values, source in zip(by_source, sources, strict=True)]

    def _can_wait(self, term: Tensor) -> bool:
        """Whether the term's sum over all steps is one matmul of two tables, or one sparse gradient."""
        ranks = {self.levels.rank(x.shape) for x in term.operands}
        if len(ranks) != 1 or not (rank := ranks.pop()):
            return False
        if isinstance(op := term.op, Contract):
            return op.left[:rank] == op.right[:rank] and set(op.left[:rank]).isdisjoint(op.out)
        return op == index.Scatter(0)

    def _summed(self, term: Tensor, tables: Sequence[Tensor]) -> Tensor:
        if isinstance(op := term.op, Contract):
            order = graph.topological([term], lambda node: node.operands if self.forward.varies(node) else ())
            if term in self.levels.zero_at_leaves(order):
                tables = list(map(self.levels.without_leaves, tables))
            skipped = self.levels.rank(term.operands[0].shape) - 1
            return contract((tables[0], op.left[skipped:]), (tables[1], op.right[skipped:]), op.out)
        rows, ids = map(self.levels.unpacked, tables)
        return index.scatter(rows, ids, 0, term.shape[0])

    def _forward_values(self, outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """What stands for the forward loop's states, and for its matmuls, which it saves. The rest is recomputed."""
        forward = self.forward
        body = set(forward.body())

        def is_saved(node: Tensor) -> bool:
            return node in body and isinstance(node.op, Contract) and self.levels.rank(node.shape) > 0

        def operands(node: Tensor) -> Sequence[Tensor]:
            return node.operands if forward.varies(node) and not is_saved(node) else ()

        saved = list(filter(is_saved, graph.topological(outputs, operands)))
        # `merge_scans` later merges this loop with the one that it extends.
        extended = replace(forward, stacked=(*forward.stacked, *map(views.fill_padding, saved)))
        finals, stacks, _ = extended.results(extended.close(self.sequences, self.initial))
        known = {
            node: self._slice_of(table, node) for node, table in zip(saved, stacks[len(forward.stacked) :], strict=True)
        }
        return known | dict(zip(forward.states, finals, strict=True))
