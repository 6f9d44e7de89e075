"""A back end that hands NVRTC the kernels that a GPU would be given. It needs no feeds, and runs nothing."""

import numpy as np

from engine.backends.base import Backend, Program
from engine.backends.cuda.buckets import Buckets
from engine.backends.cuda.lowering import TARGET, Lowered
from engine.backends.cuda.modules import Compiler, module_source
from engine.core import sizes
from engine.core.computation import Computation
from tests.cuda.stand_in import Nvrtc

_BUILT = set()  # the kernels that have passed


def _zeros(tensor):
    shape = [sizes.concrete(size, dict.fromkeys(sizes.leaves(size), 1)) for size in sizes.padded_shape(tensor.shape)]
    return np.zeros(np.maximum(shape, 0).astype(int), tensor.dtype)


class Unfed(Program):
    """Prepares the version for full windows of text as well as the one with masks, whatever it is fed."""

    def start(self, feeds):
        arrays = {key: _zeros(node) for key, node in self.inputs.items()}
        bindings = {atom: 1 for node in self.inputs.values() for size in node.shape for atom in sizes.leaves(size)}
        bindings |= {leaf: 1 for atom, _ in self._fed_lengths for leaf in sizes.leaves(atom.extent)}
        self._executable(arrays, bindings)
        self._executable(
            arrays | {key: np.array([x.extent]) for x, key in self._fed_lengths if x in self._windows}, bindings
        )
        return list(map(_zeros, self._computation.outputs))


class Collector(Backend):
    name = "collector"

    def __init__(self):
        self.programs, self.functions = [], {}

    def compile(self, outputs, updates=(), inputs=()):
        self.programs.append(Unfed(self, Computation(list(outputs), list(updates)), inputs))
        return self.programs[-1]

    def prepare(self, computation):
        self.functions |= dict.fromkeys(Lowered(Buckets(computation.through(*TARGET.passes)).computation).functions)

    def snapshot(self, variables):
        return lambda: None

    def build(self):
        """Compile the kernels of all programs so far."""
        for program in self.programs:
            program.start({})
        assert self.functions
        Compiler(Nvrtc(), 80).build(module_source([one for one in self.functions if one not in _BUILT], False))
        _BUILT.update(self.functions)
