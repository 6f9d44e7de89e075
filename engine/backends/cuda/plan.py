"""A program at one set of sizes: a flat list of calls with precomputed arguments and unrolled loops.

Running it costs Python one call for each launch. A plan that keeps being used can be captured as CUDA graphs.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from engine.backends.cuda.binding import Binder, Call, PerStep, StepCalls, blocks_for
from engine.backends.cuda.groups import BoundMember, Group, Merge
from engine.backends.cuda.launches import BLOCK, Launch, Rows
from engine.backends.cuda.lowering import Lowered
from engine.backends.cuda.residence import STATUS_BYTES
from engine.compiler.lowering.ir import HostCall, Loop
from engine.core import sizes
from engine.core.tensor import Array

BoundCall: TypeAlias = tuple[Call, Any]  # a call, and the operation that it belongs to

WORTH_CAPTURING = 3  # calls


class Plan:
    def __init__(self, lowered: Lowered, binder: Binder) -> None:
        self._lowered, self._device, self._kept = lowered, binder.device, binder.kept
        self.runs, self.is_captured = 0, False
        (self._calls,) = self._bind(lowered.operations, binder)
        if lowered.checks:
            clear = partial(self._device.runtime.memsetAsync, binder.status, 0, STATUS_BYTES, self._device.stream.ptr)
            self._calls.insert(0, (clear, None))

    def run(self) -> None:
        _run_calls(self._calls)
        self.runs += 1

    def capture(self) -> None:
        """Replace the calls between one host operator and the next by a graph. Capturing runs nothing."""
        stream, calls = self._device.stream, []
        for on_host, group in groupby(self._calls, lambda entry: isinstance(entry[1], HostCall)):
            segment = list(group)
            if not on_host and len(segment) >= WORTH_CAPTURING:
                stream.begin_capture()
                try:
                    _run_calls(segment)
                except BaseException:
                    with suppress(Exception):  # the stream is of no use until its capture has ended
                        stream.end_capture()
                    raise
                segment = [(partial(stream.end_capture().launch, stream), None)]
            calls += segment
        self._calls, self.is_captured = calls, True

    def _bind(self, operations: Sequence[Any], binder: Binder) -> list[list[BoundCall]]:
        """The calls for each of the binder's steps."""
        steps: list[list[BoundCall]] = [[] for _ in range(binder.steps)]
        if not steps:
            return steps
        for operation in operations:
            if isinstance(operation, Loop) and operation.step_sizes:
                for inner in binder.each_step(operation):
                    for calls, more in zip(steps, self._bind(operation.body, inner), strict=True):
                        calls += more
                continue
            if isinstance(operation, Loop):
                length = binder.size(operation.length)
                for at, calls in enumerate(self._bind(operation.body, binder.inside(operation))):
                    steps[at // length] += calls
                continue
            if isinstance(operation, Rows):
                columns = self._rows(operation, binder)
            elif isinstance(operation, Group):
                columns = self._group(operation, binder)
            else:
                columns = _host(operation, binder) if isinstance(operation, HostCall) else operation.bind(binder)
            for column in columns:
                for calls, call in zip(steps, column, strict=True):
                    calls.append((call, operation))
        return steps

    def _arguments(self, launch: Launch, binder: Binder) -> list[PerStep]:
        """Those that come before its geometry."""
        source = self._lowered.sources[launch]
        checks = [binder.status, self._lowered.first_check[launch]] if source.checks else []
        return [*map(binder.address, source.pointers), *map(binder.varying, source.sizes), *checks]

    def _rows(self, launch: Rows, binder: Binder) -> Iterator[StepCalls]:
        if rows := binder.size(sizes.product(launch.rows)):
            blocks = -(-rows * launch.lanes // launch.threads), 1
            yield binder.launch(
                self._lowered.sources[launch].function, blocks, [*self._arguments(launch, binder), rows]
            )

    def _group(self, group: Group, binder: Binder) -> Iterator[StepCalls]:
        members = []
        for member, grid in zip(group.members, group.grids, strict=True):
            source, (nest,) = self._lowered.sources[grid], grid.nests
            if not (kept := binder.size(nest.numel(nest.kept))):
                continue
            if not nest.reduced:
                # Two elements a thread, once there are enough to fill any GPU.
                blocks, geometry = blocks_for(source.function, max(min(kept, 1024 * BLOCK), kept // 2)), [kept]
            else:
                reduced = binder.size(nest.numel(nest.reduced))
                lanes, tiles, parts = grid.geometry(kept, reduced)
                blocks, geometry = (tiles, parts), [kept, reduced, lanes, 0]
                if isinstance(member, Merge):
                    if parts == 1:
                        continue
                    lanes, tiles, _ = grid.geometry(kept, parts)
                    blocks, geometry = (tiles, 1), [kept, parts, lanes, 1]
            members.append(BoundMember(source, blocks, [*self._arguments(grid, binder), *geometry]))
        return self._lowered.kernels[group].bind(binder, members)


def _run_calls(calls: Sequence[BoundCall]) -> None:
    operation = None
    try:
        for call, operation in calls:  # noqa: B007 (the handler reads it)
            call()
    except Exception as error:
        if operation is not None and not isinstance(operation, HostCall):
            operation = operation.grids[0] if isinstance(operation, Group) else operation
            origin = operation.statements[0].origin if isinstance(operation, Launch) else operation.origin
            place = f" for {origin.function} in {origin.entry}" if origin else ""
            error.add_note(
                f"The GPU reported this at a {type(operation).__name__}{place}. "
                "The cause may be an earlier launch, unless CUDA_LAUNCH_BLOCKING=1 and GRADSPEC_CUDA_GRAPHS=0."
            )
        raise


def _host(call: HostCall, binder: Binder) -> Iterator[StepCalls]:
    device, views = binder.device, [*call.operands, *(buffer.whole for buffer in call.results)]
    shapes = [[*map(binder.size, view.shape)] for view in views]
    strides = [[*map(binder.size, view.strides)] for view in views]

    def fetched(at: int, address: int) -> Array:
        span = 1 + sum((size - 1) * stride for size, stride in zip(shapes[at], strides[at], strict=True))
        elements = device.read(np.empty(span if all(shapes[at]) else 0, views[at].buffer.dtype), address)
        return np.lib.stride_tricks.as_strided(elements, shapes[at], [x * elements.itemsize for x in strides[at]])

    def evaluate(*addresses: int) -> None:
        count = len(call.operands)
        operands = [fetched(at, address) for at, address in enumerate(addresses[:count])]
        device.in_host_call = True
        try:
            results = call.evaluate(operands, binder.size)
        finally:
            device.in_host_call = False
        for at, value in zip(range(count, len(views)), results, strict=True):
            device.write(addresses[at], np.broadcast_to(np.asarray(value, views[at].buffer.dtype), shapes[at]))

    yield binder.calls(evaluate, *map(binder.start, views))
