"""The scan primitive: a loop over one axis, with state. Its gradient is another scan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from engine.autodiff import backpropagate, total
from engine.core import graph, sizes
from engine.core.sizes import Shape, Size
from engine.core.tensor import INT32, DType, Gradients, Primitive, Tensor
from engine.ops import elementwise, index, views


@dataclass(frozen=True, eq=False)
class Argument(Primitive):
    """A value that the loop hands to its body: the position, a slice of a sequence, or a state."""

    loop: object
    name = "argument"


def argument(loop: object, dtype: DType, shape: Sequence[Size]) -> Tensor:
    node = Tensor(Argument(loop), (), dtype, shape)
    node.loops = frozenset([loop])
    return node


@dataclass(frozen=True, eq=False)
class Scan(graph.Nested):
    """Operands: the sequences, the initial states, then what the body captures from outside.

    Results: the final states, the `stacked` values of all steps, then the totals of the `summed` values.
    The body is the set of nodes that depend on this loop's arguments; all else is computed once, outside.
    Over a ragged `length`, a padded step keeps the old state and adds nothing to a total.
    """

    loop: object
    length: Size
    rows: Shape  # the axes before the step axis, usually (batch,)
    reverse: bool
    position: Tensor
    slices: tuple[Tensor, ...] = ()
    states: tuple[Tensor, ...] = ()
    next: tuple[Tensor, ...] = ()
    stacked: tuple[Tensor, ...] = ()
    summed: tuple[Tensor, ...] = ()
    name = "scan"

    @staticmethod
    def start(length: Size, rows: Shape, reverse: bool) -> Scan:
        """An empty loop, to be filled in with `replace`."""
        loop = object()
        return Scan(loop, length, rows, reverse, argument(loop, INT32, ()))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (*self.next, *self.stacked, *self.summed)

    def resized(self, change: Callable[[Shape], Shape]) -> Scan:
        return replace(self, length=change((self.length,))[0], rows=change(self.rows))

    def varies(self, node: Tensor) -> bool:
        return self.loop in node.loops

    def body(self, outputs: Sequence[Tensor] | None = None) -> list[Tensor]:
        """The body's nodes in order, with the captured ones among them."""
        roots = self.outputs if outputs is None else outputs
        return graph.topological(roots, lambda node: node.operands if self.varies(node) else ())

    def has_rows(self, shape: Sequence[Size]) -> bool:
        return sizes.padded_shape(shape[: len(self.rows)]) == sizes.padded_shape(self.rows)

    def step_axis(self, step_value: Tensor) -> int:
        """Where the step axis stands in the sequence of such values."""
        return len(self.rows) if self.has_rows(step_value.shape) else 0

    def stacked_shape(self, step_value: Tensor) -> Shape:
        axis = self.step_axis(step_value)
        return (*step_value.shape[:axis], self.length, *step_value.shape[axis:])

    def split_operands(self, node: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        first, second = len(self.slices), len(self.slices) + len(self.states)
        return node.operands[:first], node.operands[first:second], node.operands[second:]

    def close(self, sequences: Sequence[Tensor], initial: Sequence[Tensor]) -> Tensor:
        """The node that runs this loop."""
        captured = [node for node in self.body() if not self.varies(node)]
        return graph.several(self, [*sequences, *initial, *captured])

    def results(self, node: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The final states, stacked values and totals of a closed loop."""
        shapes = [*(x.shape for x in self.states), *map(self.stacked_shape, self.stacked)]
        shapes += [x.shape for x in self.summed]
        found = [graph.result(node, at, x.dtype, shapes[at]) for at, x in enumerate(self.outputs)]
        first, second = len(self.next), len(self.next) + len(self.stacked)
        return found[:first], found[first:second], found[second:]

    def inner(self) -> Sequence[Tensor]:
        return (self.position, *self.slices, *self.states, *self.outputs)

    def rebuild(self, operands: Sequence[Tensor], inner: Sequence[Tensor]) -> Tensor:
        remaining = iter(inner[1:])
        fields = ("slices", "states", "next", "stacked", "summed")
        parts = {name: tuple(next(remaining) for _ in getattr(self, name)) for name in fields}
        op = replace(self, position=inner[0], **parts)  # type: ignore[arg-type]
        first = len(self.slices)
        return op.close(operands[:first], operands[first : first + len(self.states)])

    def gradient(self, node: Tensor, upstream: Mapping[int, Tensor], wanted: Sequence[bool]) -> Gradients:
        return _Backward(self, node).gradients(upstream, wanted)

    def step_gradients(
        self, seeds: Sequence[tuple[Tensor, Tensor]], captured: Sequence[Tensor], wanted: Sequence[bool]
    ) -> tuple[list[Tensor], dict[int, list[Tensor]]]:
        """What stands for each operand in the body; and by position, the gradient's terms for those that are wanted.

        A state that is a float always has them, since the step before needs them.
        """
        sources = [*self.slices, *self.states, *captured]
        carried = {at for at, state in enumerate(self.states, len(self.slices)) if state.is_float}
        needed = [at for at, want in enumerate(wanted) if want or at in carried]
        terms = backpropagate(seeds, [sources[at] for at in needed], self.varies)
        return sources, dict(zip(needed, terms, strict=True))


class _Backward:
    """Builds the scan that runs the other way, carrying the gradients of the states."""

    def __init__(self, forward: Scan, node: Tensor) -> None:
        self.forward = forward
        self.sequences, self.initial, self.captured = forward.split_operands(node)
        self.op = Scan.start(forward.length, forward.rows, not forward.reverse)
        self.slices: dict[Tensor, Tensor] = {}  # argument -> its sequence

    def _slice_of(self, sequence: Tensor, like: Tensor) -> Tensor:
        found = argument(self.op.loop, like.dtype, like.shape)
        self.slices[found] = sequence
        return found

    def gradients(self, upstream: Mapping[int, Tensor], wanted: Sequence[bool]) -> Gradients:
        forward = self.forward
        carried = {
            at: argument(self.op.loop, state.dtype, state.shape)
            for at, state in enumerate(forward.states)
            if state.is_float
        }
        seeds = [(forward.next[at], gradient) for at, gradient in carried.items()]
        for at, value in enumerate(forward.outputs):
            if at in upstream and at >= len(forward.next):
                is_stacked = at < len(forward.next) + len(forward.stacked)
                seeds.append((value, self._slice_of(upstream[at], value) if is_stacked else upstream[at]))

        sources, parts = forward.step_gradients(seeds, self.captured, wanted)
        first_state, first_captured = len(forward.slices), len(forward.slices) + len(forward.states)

        following = [total(parts[first_state + at], forward.states[at]) for at in carried]
        stacked: list[Tensor] = []
        summed: list[Tensor] = []
        routes: list[tuple[int, str, int]] = []  # operand, kind of result, position among its kind
        for at, terms in parts.items():
            if at < first_state and terms:
                routes.append((at, "stacked", len(stacked)))
                stacked.append(total(terms, sources[at]))
            elif at >= first_captured:
                for term in terms:
                    if self._is_row_update(term):  # stays sparse: stack the rows and their ids
                        routes.append((at, "rows", len(stacked)))
                        stacked.extend(term.operands)
                    else:
                        routes.append((at, "summed", len(summed)))
                        summed.append(term)

        outputs = [*following, *stacked, *summed]
        # An upstream gradient may come from the forward loop, whose body must stay as it is in there.
        outside = {x: x for x in (*self.captured, *upstream.values())}
        outputs = graph.substitute(outputs, outside | self._forward_values(outputs))
        first, second = len(following), len(following) + len(stacked)
        op = replace(
            self.op,
            slices=tuple(self.slices),
            states=tuple(carried.values()),
            next=tuple(outputs[:first]),
            stacked=tuple(outputs[first:second]),
            summed=tuple(outputs[second:]),
        )
        initial = [upstream[at] if at in upstream else views.filled(0, forward.states[at]) for at in carried]
        finals, stacks, totals = op.results(op.close(list(self.slices.values()), initial))

        found: dict[int, Tensor] = {first_state + at: final for at, final in zip(carried, finals, strict=True)}
        for at, kind, position in routes:
            if kind == "rows":
                value = index.scatter(stacks[position], stacks[position + 1], 0, sources[at].shape[0])
            else:
                value = (stacks if kind == "stacked" else totals)[position]
            found[at] = found[at] + value if at in found else value
        return [found.get(at) for at in range(len(sources))]

    def _is_row_update(self, term: Tensor) -> bool:
        if term.op != index.Scatter(0):
            return False
        rows, ids = term.operands
        return self.op.step_axis(rows) == self.op.step_axis(ids)

    def _forward_values(self, outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Arguments of the backward loop for the forward values that it uses, which the forward loop stacks."""
        forward = self.forward
        body = set(forward.body())
        sequence_of = dict(zip(forward.slices, self.sequences, strict=True))

        def is_saved(node: Tensor) -> bool:
            free = isinstance(node.op, views.View) or node.op is elementwise.STOP_GRADIENT
            return node in body and forward.varies(node) and not free

        def operands(node: Tensor) -> Sequence[Tensor]:
            return node.operands if forward.varies(node) and not is_saved(node) else ()

        used = [node for node in graph.topological(outputs, operands) if is_saved(node)]
        saved = [node for node in used if node not in sequence_of and node is not forward.position]
        # `merge_scans` later merges this loop with the one that it extends.
        extended = replace(forward, stacked=(*forward.stacked, *saved))
        stacks = extended.results(extended.close(self.sequences, self.initial))[1]
        sequence_of.update(zip(saved, stacks[len(forward.stacked) :], strict=True))

        known = {node: self._slice_of(sequence_of[node], node) for node in used if node is not forward.position}
        return known | {forward.position: self.op.position}
