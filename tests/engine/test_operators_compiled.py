"""Every row of the operator table, compiled, against the reference. A group of rows is one program."""

import numpy as np
import pytest

from engine.backends import backend, cpu
from tests.engine.cases import Case
from tests.engine.table import GROUPS

TOLERANCE = {"float32": 2e-5, "float64": 1e-11}  # relative to the largest cell, or to 1 if that is smaller


def compiled(cases, device="cpu"):
    """The values, then the gradients, of each case."""
    roots = [[*case.outputs, *case.gradients] for case in cases]
    inputs = [x for case in cases for x in case.inputs.values()]
    feeds = {name: value for case in cases for name, value in case.feeds.items()}
    found = iter(backend(device).compile([root for own in roots for root in own], inputs=inputs)(feeds))
    return [[next(found) for _ in own] for own in roots]


def faults(case, results, dtype):
    labels = [*["value"] * len(case.outputs), *(f"gradient of {name}" for name in case.sources)]
    for label, found, wanted in zip(labels, results, case.run([*case.outputs, *case.gradients]), strict=False):
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            yield f"{label} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
        elif wanted.dtype.kind != "f":
            if not np.array_equal(found, wanted):
                yield f"{label} is {found.tolist()}, not {wanted.tolist()}"
        elif wanted.dtype != dtype:
            yield f"{label} is {wanted.dtype} in a {dtype} model"
        elif not (error := np.abs(found - wanted).max(initial=0)) <= TOLERANCE[dtype] * np.abs(wanted).max(initial=1):
            yield f"{label} is off by {error:.2g}"


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("group", GROUPS)
def test_compiled_matches_reference(group, dtype, monkeypatch):
    # The two types' kernels differ only in their types, and optimising them takes four fifths of the compiler's time.
    # So float32 shows that they survive it, and float64 that they are exact. The random graphs show both at once.
    if dtype == "float64":
        monkeypatch.setattr(cpu, "PROGRAM_FLAGS", (*cpu.PROGRAM_FLAGS, "-O0"))
    cases = [Case(row, dtype, prefix=f"{at}.") for at, row in enumerate(GROUPS[group]) if row.compiled]
    try:
        results = compiled(cases)
    except Exception as error:
        while len(cases) > 1:  # find the row at fault by halves
            half = cases[: len(cases) // 2]
            try:
                compiled(half)
                cases = cases[len(half) :]
            except Exception:
                cases = half
        error.add_note(f"the likely row: {cases[0].row.expression}")
        raise
    pairs = zip(cases, results, strict=True)
    found = [f"{case.row.expression}: {fault}" for case, own in pairs for fault in faults(case, own, dtype)]
    assert not found, "\n".join(found)
