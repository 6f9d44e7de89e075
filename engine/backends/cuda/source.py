"""Renders a launch as a CUDA kernel. Expressions come from the shared renderer, and this adds the loops."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.backends import render
from engine.backends.cuda.launches import BLOCK, WARP, Grid, Launch, LoopNest, Rows
from engine.backends.cuda.modules import Function
from engine.compiler.lowering.ir import Buffer, Check, Expression, Statement, gathered_in
from engine.core import sizes
from engine.core.sizes import Size

_OWN_GRID = "const Pair block = {blockIdx.x, blockIdx.y}, grid = {gridDim.x, gridDim.y};"


@dataclass(frozen=True)
class LaunchSource:
    """The function takes `pointers`; `sizes`; if it has `checks`, the status words and the number of its first check;
    and then its geometry. Nothing else is in its text, so equal kernels are one function."""

    function: Function
    parameters: list[tuple[str, str]]  # each one's type and name
    body: str  # which finds its place in `block` and `grid`, so that a group can run it too
    pointers: list[Buffer]
    sizes: list[Size]
    checks: list[Check]


def render_launch(launch: Launch) -> LaunchSource:
    renderer = _Renderer(launch)
    if isinstance(launch, Rows):
        return renderer.rows(launch)
    assert isinstance(launch, Grid)
    return renderer.reduction(launch) if launch.nests[0].reduced else renderer.pointwise()


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{", *lines, "}"]


class _Renderer(render.ExpressionRenderer):
    index_type = "idx"

    def __init__(self, launch: Launch) -> None:
        depth, scratch = (len(launch.rows), launch.scratch) if isinstance(launch, Rows) else (0, {})
        super().__init__(depth, scratch)
        self.launch = launch
        self.lines: list[str] = []  # of the loop body being written

    def pointwise(self) -> LaunchSource:
        """A thread for each element."""
        (nest,) = self.launch.nests
        loop = f"for (idx at = (idx)block.x * {BLOCK} + threadIdx.x; at < count; at += grid.x * {BLOCK})"
        lines = _block(loop, [*self._counters("at", nest, nest.kept), *self._body(nest)])
        return self._source(lines, ["count"], BLOCK, 0)

    def reduction(self, grid: Grid) -> LaunchSource:
        """`lanes` threads for each kept element, in each of grid.y parts. With `merging`, its input is the parts."""
        (nest,) = grid.nests
        lines = [f"const u32 width = {BLOCK} / (u32)lanes;"]
        if grid.lanes_are_adjacent:
            lines.append("const u32 lane = threadIdx.x % (u32)lanes, column = threadIdx.x / (u32)lanes;")
            bits, read, written = "1, lanes", "out * reduced + at", "out * grid.y + block.y"
        else:
            lines.append("const u32 lane = threadIdx.x / width, column = threadIdx.x % width;")
            bits, read, written = f"width, {BLOCK}", "at * kept + out", "block.y * kept + out"
        lines += ["const idx out = (idx)block.x * width + column;", *self._totals(nest)]

        partials = [self._pointer(grid.partials[statement]) for statement in nest.reductions]
        loop = "for (idx at = block.y * lanes + lane; at < reduced; at += grid.y * lanes)"
        merge = [self._combined(s, f"a{n}", f"{partials[n]}[{read}]") for n, s in enumerate(nest.reductions)]
        first = _block(loop, [*self._counters("at", nest, nest.reduced), *self._body(nest)])
        kept = self._counters("out", nest, nest.kept)
        lines += _block("if (out < kept && merging)", _block(loop, merge))
        lines += _block("else if (out < kept)", [*kept, *first])
        lines += self._combined_lanes(nest, bits)
        lines.append("if (out >= kept || lane) return;")
        lines += _block("if (grid.y > 1)", [f"{name}[{written}] = a{n};" for n, name in enumerate(partials)])
        lines += _block("else", [*kept, *self._finish(nest)])
        return self._source(lines, ["kept", "reduced", "lanes", "merging"], BLOCK, 8 * BLOCK)

    def rows(self, launch: Rows) -> LaunchSource:
        """Threads past the last row skip the work but not the barriers."""
        lanes, depth = launch.lanes, self.depth
        lines = [
            f"const u32 lane = threadIdx.x % {lanes}, own = threadIdx.x / {lanes};",
            f"const idx row = (idx)block.x * {launch.threads // lanes} + own;",
        ]
        for buffer, (start, elements) in launch.scratch.items():
            kind, name = render.c_type(buffer.dtype), self._scratch_name(buffer)
            lines.append(f"{kind} *const {name} = ({kind} *)(shared_words + {start // 8}) + own * {elements};")
        lines += self._counters("row", launch.nests[0], range(depth))

        def over(nest: LoopNest, axes: Sequence[int], body: Sequence[str]) -> list[str]:
            loop = f"if (row < rows) for (idx out = lane; out < {self._size(nest.numel(axes))}; out += {lanes})"
            return _block(loop, [*self._counters("out", nest, axes), *body])

        for nest in launch.nests:
            if nest is not launch.nests[0] and lanes > 1:
                lines.append("__syncthreads();" if lanes > WARP else "__syncwarp();")
            body = self._body(nest)
            if launch.is_shared(nest):
                found = [*self._totals(nest), *over(nest, nest.reduced, body)]
                found += self._combined_lanes(nest, f"1, {lanes}")
                lines += _block("", [*found, *_block("if (row < rows && !lane)", self._finish(nest))])
                continue
            if nest.reduced:
                loop = f"for (idx at = 0; at < {self._size(nest.numel(nest.reduced))}; at++)"
                body = _block(loop, [*self._counters("at", nest, nest.reduced), *body])
                body = [*self._totals(nest), *body, *self._finish(nest)]
            lines += over(nest, nest.kept[depth:], body)
        return self._source(lines, ["rows"], launch.threads, launch.shared_bytes)

    def _source(self, lines: Sequence[str], geometry: Sequence[str], threads: int, shared_bytes: int) -> LaunchSource:
        # A pointer that is written through gets no `restrict`, which would let accesses move across barriers.
        written = set(self.launch.writes())
        parameters = [
            (
                f"{render.c_type(one.dtype)} *"
                if one in written
                else f"const {render.c_type(one.dtype)} *__restrict__ ",
                name,
            )
            for one, name in self.buffers.items()
        ]
        parameters += [("i64 ", f"given_{name}") for name in self.symbols.values()]
        if self.checks:
            parameters += [("i64 *", "status"), ("i64 ", "site")]
        parameters += [("i64 ", f"given_{name}") for name in geometry]
        head = [f"const idx {name} = given_{name};" for name in (*self.symbols.values(), *geometry)]
        body = "\n".join([*head, *lines])
        function = Function(
            ", ".join(kind + name for kind, name in parameters), f"{_OWN_GRID}\n{body}", threads, shared_bytes
        )
        return LaunchSource(
            function, parameters, body, list(self.buffers), list(map(sizes.of, self.symbols)), self.checks
        )

    def _counters(self, flat: str, nest: LoopNest, axes: Sequence[int]) -> list[str]:
        """The counters of some axes, from a number that runs through their elements."""
        lines, rest = [], f"(uidx){flat}"
        for axis in axes[:0:-1]:
            extent = f"(uidx)({self._size(nest.domain[axis])})"
            lines += [f"const idx i{axis} = {rest} % {extent};", f"const uidx rest{axis} = {rest} / {extent};"]
            rest = f"rest{axis}"
        return lines + [f"const idx i{axis} = {rest};" for axis in axes[:1]]

    def _size_as_value(self, value: Size) -> str:
        """A value, such as a count of elements, may outgrow the counters."""
        return render.size(value, lambda symbol: f"(i64){self._symbol(symbol)}")

    def _declare(self, expression: Expression, text: str) -> str:
        name = f"v{len(self.names)}"
        self.lines.append(f"const {render.value_type(expression.dtype)} {name} = {text};")
        return name

    def _body(self, nest: LoopNest) -> list[str]:
        """The loop body for one element. Hoisting its invariants is left to the compiler."""
        self.lines, self.names, self.stored = [], {}, {}
        reductions = nest.reductions
        for statement in nest.statements:
            value = self._value(statement.value)
            if statement in reductions:
                line = self._combined(statement, f"a{reductions.index(statement)}", value)
            elif statement.mode != "assign":
                line = self._store(statement, value)
            else:
                self.stored[statement.target, statement.offset] = value
                line = "" if statement.target in self.launch.registers else self._store(statement, value)
            self.lines.append(line)
        return list(filter(None, self.lines))

    def _store(self, statement: Statement, value: str) -> str:
        element = self._element(statement.target, statement.offset)
        if gathered_in(statement.offset):  # an update of some rows, whose padding is row −1
            return f"if ({self._size(statement.offset)} >= 0) {element} = {value};"
        return self._combined(statement, element, value) if statement.mode == "accumulate" else f"{element} = {value};"

    @staticmethod
    def _totals(nest: LoopNest) -> list[str]:
        return [
            f"{render.value_type(statement.target.dtype)} a{number} = {render.initial_value(statement)};"
            for number, statement in enumerate(nest.reductions)
        ]

    @staticmethod
    def _combined_lanes(nest: LoopNest, bits: str) -> list[str]:
        lines = []
        for number, statement in enumerate(nest.reductions):
            kind = render.value_type(statement.target.dtype)
            function = f"[]({kind} x, {kind} y) -> {kind} {{ return {render.combination(statement, 'x', 'y')}; }}"
            lines.append(f"a{number} = combine_lanes(a{number}, {bits}, {function});")
        return lines

    def _finish(self, nest: LoopNest) -> list[str]:
        return [self._store(statement, f"a{number}") for number, statement in enumerate(nest.reductions)]
