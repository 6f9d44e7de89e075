"""One GPU: its streams, memory, transfers and loaded kernels.

All work is queued on one stream, so memory that Python has let go of may be handed out again at once: whatever uses
it next comes later on that stream. Only feeds are uploaded on a second stream, and events tie it to the first.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Collection
from types import TracebackType
from typing import Any, TypeAlias

import numpy as np

from engine.backends.cuda import libraries
from engine.backends.cuda.modules import Compiler, Function, module_source
from engine.core.errors import EngineError
from engine.core.tensor import Array

Memory: TypeAlias = Any  # a block from one of CuPy's pools. `ptr` is its address, and it is freed with the object

WORKSPACE = 32 << 20  # bytes for cuBLAS, which would otherwise allocate inside a graph
LARGEST_PINNED = 4 << 20  # bytes of a one-off upload that are worth pinning memory for
MAX_SPARE = 1 << 30  # bytes that the arena may have beyond what is needed
MAX_IN_FLIGHT = 256  # transfers that the host may run ahead by
_OUT_OF_MEMORY = 2  # the status, in both the runtime and the driver
_NO_DEVICE = 100


class Device:
    """An open GPU. Use it inside `with device:`, which makes it current and keeps other threads out."""

    def __init__(self, found: libraries.Libraries, index: int) -> None:
        self.cuda, self.runtime, self.cublas, self.index = found.cuda, found.cuda.runtime, found.cublas, index
        properties = self.runtime.getDeviceProperties(index)
        self.card: str = properties["name"].decode()
        self.architecture: int = 10 * properties["major"] + properties["minor"]
        self.in_host_call = False
        self._lock = threading.RLock()
        self._functions: dict[tuple[str, bool], int] = {}
        self._in_flight: deque[tuple[Any, Memory]] = deque()  # pinned memory, and the event that ends its transfer
        self._arena: Memory = None
        self._arena_size = -1
        with self:
            self.compiler = Compiler(found.nvrtc, self.architecture)
            self.stream, self.upload_stream = (self.cuda.Stream(non_blocking=True) for _ in range(2))
            self._pool, self._pinned_pool = self.cuda.MemoryPool(), self.cuda.PinnedMemoryPool()
            self._workspace = self.allocate(WORKSPACE, "cuBLAS")
            self.handle: int = self.cublas.create()
            self.cublas.set_stream(self.handle, self.stream.ptr)  # first, since it discards the workspace
            self.cublas.set_workspace(self.handle, self._workspace.ptr, WORKSPACE)

    def __enter__(self) -> None:
        self.runtime.setDevice(self.index)
        self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._lock.release()
        failures = (self.runtime.CUDARuntimeError, self.cuda.driver.CUDADriverError)
        if isinstance(error, failures) and error.status == _OUT_OF_MEMORY:
            raise self._too_little_memory("CUDA could not allocate what it needs") from error

    def _too_little_memory(self, detail: str) -> EngineError:
        return EngineError(
            f"cuda:{self.index} ({self.card}) has too little memory: {detail}\n"
            "Lower train.batch and raise train.accumulate to match, stop other programs on that GPU, "
            "or use --device cpu"
        )

    def allocate(self, size: int, purpose: str) -> Memory:
        try:
            return self._pool.malloc(max(size, 1))
        except MemoryError:
            free, total = (f"{count / 1e6:,.0f} MB" for count in self.runtime.memGetInfo())
            detail = f"{size / 1e6:,.0f} MB are needed for {purpose}, and {free} of {total} are free"
            raise self._too_little_memory(detail) from None

    def arena(self, size: int) -> int:
        """The address of at least `size` bytes, which all programs share. Nothing in them outlives a run.

        When they move, every plan must be made again, so they have room to spare if the GPU has.
        """
        if size > self._arena_size:
            if self._arena is not None:  # give the old one back first
                self._arena, self._arena_size = None, -1
                self.stream.synchronize()
                self._pool.free_all_blocks()
            free = self.runtime.memGetInfo()[0]
            spare = next((one for one in (min(2 * size, MAX_SPARE), size // 4) if size + one < free // 2), 0)
            self._arena = self.allocate(size + spare, "one batch's intermediate values")
            self._arena_size = size + spare
        address: int = self._arena.ptr
        return address

    def functions(self, wanted: Collection[Function], wide: bool) -> dict[Function, int]:
        """The kernels' handles. Those that are new are built together."""
        new = {one.name: one for one in wanted if (one.name, wide) not in self._functions}
        if new:
            module = self.cuda.driver.moduleLoadData(self.compiler.build(module_source(new.values(), wide)))
            self._functions |= {(name, wide): self.cuda.driver.moduleGetFunction(module, name) for name in new}
        return {one: self._functions[one.name, wide] for one in wanted}

    def pinned(self, size: int) -> tuple[Memory, Array]:
        """Host memory that transfers can use while the host goes on, and its bytes."""
        in_flight = self._in_flight
        if len(in_flight) > MAX_IN_FLIGHT:
            in_flight[0][0].synchronize()
        while in_flight and in_flight[0][0].done:
            in_flight.popleft()
        memory = self._pinned_pool.malloc(max(size, 1))
        return memory, np.frombuffer(memory, np.uint8, size)

    def mark(self, stream: Any, pinned: Memory = None) -> Any:
        """An event for all that is queued on a stream so far. `pinned` is kept from reuse until then."""
        event = self.cuda.Event(disable_timing=True)
        event.record(stream)
        if pinned is not None:
            self._in_flight.append((event, pinned))
        return event

    def upload(self, target: int, source: int, size: int, stream: Any) -> None:
        if size:
            self.runtime.memcpyAsync(target, source, size, self.runtime.memcpyHostToDevice, stream.ptr)

    def download(self, target: int, source: int, size: int) -> None:
        if size:
            self.runtime.memcpyAsync(target, source, size, self.runtime.memcpyDeviceToHost, self.stream.ptr)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self.runtime.memcpyAsync(target, source, size, self.runtime.memcpyDeviceToDevice, self.stream.ptr)

    def write(self, target: int, array: Array) -> None:
        """Put an array's elements on the device. The caller may change the array as soon as this returns."""
        array = np.ascontiguousarray(array)
        if array.nbytes > LARGEST_PINNED:
            self.upload(target, array.ctypes.data, array.nbytes, self.stream)
            self.stream.synchronize()
        else:
            memory, data = self.pinned(array.nbytes)
            data[...] = array.reshape(-1).view(np.uint8)
            self.upload(target, memory.ptr, array.nbytes, self.stream)
            self.mark(self.stream, memory)

    def read(self, array: Array, source: int) -> Array:
        """Wait for the device, and fill a contiguous array from it."""
        assert array.flags.c_contiguous
        self.download(array.ctypes.data, source, array.nbytes)
        self.stream.synchronize()
        return array


@functools.cache
def _opened(found: libraries.Libraries, index: int) -> Device:
    runtime = found.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            raise EngineError(
                f"--device cuda needs an NVIDIA driver that is as new as the CUDA in use ({error})\n"
                "Install or update the driver until nvidia-smi lists the GPU, or use --device cpu"
            ) from error
        count = 0
    if not count:
        raise EngineError(
            "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if index >= count:
        cards = (f"cuda:{at} ({runtime.getDeviceProperties(at)['name'].decode()})" for at in range(count))
        raise EngineError(f"there is no GPU cuda:{index}; choose from {', '.join(cards)}")
    try:
        return Device(found, index)
    except (RuntimeError, OSError, found.cublas.cuBLASError) as error:
        raise EngineError(
            f"cuda:{index} could not be set up: {error}\n"
            f"If a CUDA library is missing, run {libraries.INSTALL}. If the GPU is full or busy, free it. "
            "Or use --device cpu"
        ) from error


def open_device(index: int) -> Device:
    """The one `Device` for that GPU, or an error that says what to do."""
    return _opened(libraries.load(), index)
