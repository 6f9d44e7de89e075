"""Runs a program on a GPU: it uploads the feeds, runs a plan, and downloads the results or leaves them there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from engine.backends.base import AsyncArray, Bindings, Precision, unbound_size
from engine.backends.cuda.binding import Binder, StepSizes
from engine.backends.cuda.buckets import Buckets
from engine.backends.cuda.device import Device, Memory
from engine.backends.cuda.lowering import Lowered
from engine.backends.cuda.plan import Plan
from engine.backends.cuda.residence import STATUS_BYTES, DeviceArray, Results, device_variable
from engine.backends.reference import Interpreter
from engine.compiler.lowering.ir import Buffer
from engine.core import sizes
from engine.core.computation import Computation
from engine.core.parameters import Variable
from engine.core.tensor import Array
from engine.ops.cache import Cache
from engine.ops.leaves import Input

MAX_PLANS = 256  # combinations of sizes whose plans a program remembers
MAX_GRAPHS = 64  # of them that may be captured
WARMUP_RUNS = 2  # before a plan is captured. They also let cuBLAS load its kernels, outside any capture
MAX_NARROW = 1 << 30  # elements up to which counters are 32 bits wide, with room for a thread to step past the end
MAX_ROUNDED = 2 << 30  # bytes of temporaries past which padding would cost more than plans, so sizes stay exact
MIN_FEEDS = 1 << 20  # bytes. Plans hold the address of the feeds, so that memory should seldom move
ALIGNMENT = 256


def _end_to_end(buffers: Sequence[Buffer], bindings: Bindings, start: int = 0) -> list[int]:
    """Where each buffer starts, in bytes, and then where they end."""
    needs = (max(sizes.concrete(sizes.product(one.shape), bindings), 0) * one.dtype.itemsize for one in buffers)
    return list(accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in needs), initial=start))


@dataclass
class _Layout:
    """The byte offsets of the buffers, for one set of sizes."""

    bindings: Bindings
    inputs: list[int]  # in the program's own memory
    temporaries: list[int]  # in the arena. The status words follow them, and then the outputs
    outputs: list[int]  # from the status words
    is_wide: bool
    step_sizes: StepSizes
    plan: Plan | None = None
    bases: tuple[int, int] = (0, 0)  # the addresses of the inputs and the arena when the plan was made


class CudaProgram:
    def __init__(self, device: Device, computation: Computation, precision: Precision, captures: bool) -> None:
        self.device, self._computation, self._captures = device, computation, captures
        self._buckets = Buckets(computation)
        self.lowered = lowered = Lowered(self._buckets.computation, precision)
        self._inputs = [one for one in lowered.buffers if isinstance(one.backing, Input)]
        self._keys = [one.backing.key for one in self._inputs if isinstance(one.backing, Input)]
        # Scalars and ids are what the host asks for, so they come first and are sent without being asked for.
        asked = [one for one in lowered.outputs if one.dtype.kind != "f" or not one.shape]
        self._outputs, self._asked = asked + [one for one in lowered.outputs if one not in asked], len(asked)
        self._positions = list(map(self._outputs.index, lowered.outputs))
        self._layouts: dict[tuple[object, ...], _Layout] = {}
        self._feeds: Memory = None
        self._feeds_size = -1
        self._fixed: dict[Buffer, Memory] = {}
        with device:
            self._finished = device.mark(device.stream)  # with the feeds' memory
            self._place_variables()
            for buffer in lowered.buffers:
                if isinstance(buffer.backing, np.ndarray):
                    self._fixed[buffer] = device.allocate(buffer.backing.nbytes, "a constant")
                    device.write(self._fixed[buffer].ptr, buffer.backing)
        self._caches = [x for x in self._variables if isinstance(x, Cache)]

    def _place_variables(self) -> None:
        """Done again when a cache has grown, and so moved."""
        held = {one: x for one in self.lowered.buffers if isinstance(x := one.backing, Variable)}
        self._variables = {x: device_variable(self.device, x) for x in held.values()}
        self._fixed |= {buffer: self._variables[x].memory for buffer, x in held.items()}
        self._written = [(x, own) for x, own in self._variables.items() if x in self.lowered.updated]
        self._layouts.clear()

    def __call__(self, feeds: Mapping[str, Array], bindings: Bindings) -> list[Array]:
        return list(map(np.asarray, self.start(feeds, bindings, stay=False)))

    def start(self, feeds: Mapping[str, AsyncArray], bindings: Bindings, stay: bool = True) -> list[AsyncArray]:
        """With `stay`, outputs can be fed to other programs without leaving the device."""
        device = self.device
        with device:
            if device.in_host_call:  # a plugin has called us, and the arena holds its caller's values
                return Interpreter(self._computation)({key: np.asarray(x) for key, x in feeds.items()}, bindings)
            if any(self._variables[cache].size != cache.nbytes for cache in self._caches):
                self._place_variables()
            try:
                feeds = {**feeds, **self._buckets.feeds(bindings)}
                layout = self._layout(self._buckets.bindings(bindings), feeds)
                if layout.temporaries[-1] > MAX_ROUNDED:
                    layout = self._layout(bindings, feeds)
                plan = self._plan(layout)
            except KeyError as missing:
                if not isinstance(missing.args[0], sizes.Symbol):
                    raise
                raise unbound_size(missing.args[0]) from None
            for variable, own in self._variables.items():
                own.upload_if_stale(variable)
            self._feed(feeds, layout.inputs)
            try:
                plan.run()
            finally:
                for variable, own in self._written:
                    own.written(variable)
                self._finished = device.mark(device.stream)
            if not self._outputs and not self.lowered.checks:
                return []
            results = self._results(layout, stay and bool(self._outputs))
        if not self._outputs:  # nothing would be read that could report a bad index
            results.wait()
        found = [
            DeviceArray(results, offset, tuple(sizes.concrete(size, bindings) for size in one.shape), one.dtype)
            for offset, one in zip(layout.outputs, self._outputs, strict=False)
        ]
        return [found[at] for at in self._positions]

    def _layout(self, bindings: Bindings, feeds: Mapping[str, AsyncArray]) -> _Layout:
        step_sizes: StepSizes = {size: tuple(feeds[size.key].tolist()) for size in self.lowered.step_sizes}
        key = (*bindings.items(), *step_sizes.values())
        if (layout := self._layouts.pop(key, None)) is None:
            layout = _Layout(
                bindings,
                _end_to_end(self._inputs, bindings),
                self.lowered.arena.offsets(bindings),
                _end_to_end(self._outputs, bindings, math.ceil(STATUS_BYTES / ALIGNMENT) * ALIGNMENT),
                any(sizes.concrete(extent, bindings) > MAX_NARROW for extent in self.lowered.extents),
                step_sizes,
            )
            if len(self._layouts) >= MAX_PLANS:
                del self._layouts[next(iter(self._layouts))]
        self._layouts[key] = layout  # the most recently used comes last
        return layout

    def _plan(self, layout: _Layout) -> Plan:
        device, size = self.device, layout.inputs[-1]
        if size > self._feeds_size:
            size = max(size if self._feeds is None else size + size // 4, MIN_FEEDS)
            self._feeds, self._feeds_size = device.allocate(size, "a batch"), size
            self._finished = device.mark(device.stream)  # work that is queued may still use this memory
        bases = (self._feeds.ptr, device.arena(layout.temporaries[-1] + layout.outputs[-1]))
        if layout.plan is None or layout.bases != bases:
            status = bases[1] + layout.temporaries[-1]
            addresses = {buffer: memory.ptr for buffer, memory in self._fixed.items()}
            addresses |= {one: bases[0] + at for one, at in zip(self._inputs, layout.inputs, strict=False)}
            addresses |= {one: bases[1] + layout.temporaries[at] for one, at in self.lowered.arena.slot_of.items()}
            addresses |= {one: status + at for one, at in zip(self._outputs, layout.outputs, strict=False)}
            functions = device.functions(self.lowered.functions, layout.is_wide)
            binder = Binder(device, functions, addresses, status, layout.bindings, layout.step_sizes)
            layout.plan, layout.bases = Plan(self.lowered, binder), bases
        plan = layout.plan
        if self._captures and plan.runs == WARMUP_RUNS and not plan.is_captured:
            plans = (other.plan for other in self._layouts.values() if other.plan and other.bases == bases)
            if sum(other.is_captured for other in plans) < MAX_GRAPHS:
                plan.capture()
        return plan

    def _feed(self, feeds: Mapping[str, AsyncArray], offsets: Sequence[int]) -> None:
        """Host arrays are uploaded together on their own stream, to overlap with any program that is running."""
        device, values = self.device, [feeds[key] for key in self._keys]
        on_host = [isinstance(value, np.ndarray) for value in values]
        runs = [list(run) for is_host, run in groupby(range(len(values)), on_host.__getitem__) if is_host]
        if runs:
            memory, data = device.pinned(sum(offsets[run[-1] + 1] - offsets[run[0]] for run in runs))
            device.upload_stream.wait_event(self._finished)
            used = 0
            for run in runs:
                start, size = offsets[run[0]], offsets[run[-1] + 1] - offsets[run[0]]
                for at in run:
                    place = used + offsets[at] - start
                    data[place : place + values[at].nbytes] = values[at].reshape(-1).view(np.uint8)
                device.upload(self._feeds.ptr + start, memory.ptr + used, size, device.upload_stream)
                used += size
            device.stream.wait_event(device.mark(device.upload_stream, memory))
        for value, offset, is_host in zip(values, offsets, on_host, strict=False):
            if not is_host:
                device.copy(self._feeds.ptr + offset, value.address, value.nbytes)

    def _results(self, layout: _Layout, stay: bool) -> Results:
        device, source = self.device, layout.bases[1] + layout.temporaries[-1]
        kept = device.allocate(layout.outputs[-1], "a batch's results") if stay else None
        pinned, data = device.pinned(layout.outputs[self._asked if stay else -1])
        device.download(pinned.ptr, source, len(data))
        arrival = device.mark(device.stream, pinned)
        if kept is not None:  # the next program will overwrite the arena
            device.copy(kept.ptr, source, layout.outputs[-1])
        return Results(device, kept, arrival, data, self.lowered.checks)
