"""The `cuda` back end: generated kernels and cuBLAS matmuls on one NVIDIA GPU, through CuPy."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from engine.backends.base import AsyncArray, Backend, Bindings, Executable, warn_once
from engine.backends.cuda import residence
from engine.backends.cuda.collective import nccl_all_reducer
from engine.backends.cuda.device import open_device
from engine.backends.cuda.lowering import TARGET
from engine.backends.cuda.program import CudaProgram
from engine.backends.cuda.residence import DeviceArray
from engine.backends.process_group import ProcessGroup
from engine.core.computation import Computation
from engine.core.parameters import Variable
from engine.core.tensor import DType

GRAPHS = "GRADSPEC_CUDA_GRAPHS"  # set to 0, it turns off the replay of CUDA graphs
_AMPERE = 80  # the first architecture whose tensor cores take bfloat16 and TF32


class Cuda(Backend):
    on_host = False

    def __init__(self, index: int = 0) -> None:
        self.device = open_device(index)
        self.name = f"cuda:{index}"
        self.captures = os.environ.get(GRAPHS) != "0"
        if self.device.architecture >= _AMPERE:
            self.precisions = ("full", "bfloat16", "tf32")

    def prepare(self, computation: Computation) -> Executable:
        computation = computation.through(*TARGET.passes)
        return CudaProgram(self.device, computation, self.precision, self.captures)

    def start(self, executable: Executable, feeds: Mapping[str, AsyncArray], bindings: Bindings) -> list[AsyncArray]:
        assert isinstance(executable, CudaProgram)
        return executable.start(feeds, bindings)

    def synchronize(self) -> None:
        with self.device:
            self.device.stream.synchronize()

    def _holds(self, value: object) -> bool:
        return isinstance(value, DeviceArray) and value.results.device is self.device

    def as_feed(self, value: Any, dtype: DType) -> AsyncArray:
        return value if self._holds(value) and value.dtype == dtype else super().as_feed(value, dtype)

    def concatenate(self, parts: Sequence[AsyncArray]) -> AsyncArray:
        if len(parts) > 1 and all(map(self._holds, parts)):
            return residence.concatenate(self.device, parts)
        return super().concatenate(parts)

    def all_reducer(self, group: ProcessGroup) -> Callable[[Sequence[Variable]], None]:
        if (all_reduce := nccl_all_reducer(self.device, group)) is None:
            warn_once("note: gradients go through the host, since not every rank has NCCL and a GPU to itself")
        return all_reduce or group.all_reduce_variables

    def snapshot(self, variables: Iterable[Variable]) -> Callable[[], None]:
        return residence.snapshot(self.device, variables)
