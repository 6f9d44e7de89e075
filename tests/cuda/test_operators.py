"""Every row of the operator table, with its gradients, against the reference."""

import pytest

from tests.cuda.collector import Collector
from tests.cuda.support import cases
from tests.engine.cases import Case
from tests.engine.checks import compiled, faults
from tests.engine.table import GROUPS

# These hold the primitives. The other groups are compositions, and without a GPU are only compiled.
RUN = ["elementwise", "reductions", "shapes", "indexing", "products", "scans", "convolution", "segments", "trees"]


def cases_of(group, dtype):
    return [Case(row, dtype, prefix=f"{at}.") for at, row in enumerate(GROUPS[group])]


def check(group, dtype):
    rows = cases_of(group, dtype)
    pairs = zip(rows, compiled(rows, "cuda"), strict=True)
    found = [f"{case.row.expression}: {fault}" for case, own in pairs for fault in faults(case, own, dtype)]
    assert not found, "\n".join(found)


@cases("group", RUN, GROUPS)
def test_float32(gpu, group):
    check(group, "float32")


# The two types' kernels differ only in their types and the names of mathematical functions, which this group covers.
@cases("group", ["elementwise"], GROUPS)
def test_float64(gpu, group):
    check(group, "float64")


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("group", [group for group in GROUPS if group not in RUN])
def test_every_kernel_compiles(group):
    collector = Collector()
    collector.compile([root for case in cases_of(group, "float32") for root in (*case.outputs, *case.gradients)])
    collector.build()
