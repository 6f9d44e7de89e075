"""Checks that a spectrogram is told the rate at which its sound was sampled."""

from collections.abc import Mapping

from engine.core import graph
from engine.core.errors import EngineError
from engine.core.tensor import Tensor
from engine.ops.leaves import Input
from specs.settings.inputs import KnownInput


def check_rate(samples: Tensor, rate: int, sources: Mapping[Tensor, KnownInput]) -> None:
    """Only samples that keep a sound's length are checked, since others may be resampled, as `sound[:, ::2]` is."""
    behind = graph.topological([samples], lambda node: node.operands if node.shape == samples.shape else ())
    for known in (sources[x] for x in behind if isinstance(x.op, Input) and x in sources and x.shape == samples.shape):
        if (own := known.settings.sample_rate(known.facts)) not in (None, rate):
            raise EngineError(
                f"spectrogram has rate={rate}, but `{known.name}` has {own} samples a second; "
                f"write rate={own} here, or give the input `rate: {rate}` to resample it"
            )
