"""Each way of laying work over threads, and each way of calling cuBLAS, at the sizes where the choice changes."""

import itertools

import numpy as np
import pytest

from engine.backends import backend
from engine.backends.cuda import buckets, gemm
from engine.backends.cuda.lowering import TARGET, Lowered
from engine.compiler.lowering.ir import Loop
from engine.core import sizes
from engine.core.computation import Computation
from engine.ops import index
from engine.ops.contraction import einsum
from engine.ops.leaves import placeholder
from engine.ops.scan import scan
from tests.compiler.random_graphs import BATCHES, F, RandomGraph, assert_agrees
from tests.cuda.support import Compared, assert_near, cases

M, N, K = map(sizes.symbol, "mnk")


def test_reductions_along_any_axes(gpu):
    x = placeholder("x", [M, N, K], "float64")
    every = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
    values = {f"sum over {axes}": F.sum(x, axes) for axes in every}
    values |= {"max of all": F.max(x), "min of columns": F.min(x, 0), "count": F.sum(x > 0, (0, 1))}
    compared, random = Compared(values), np.random.default_rng(0)
    shapes = [(1, 1, 1), (3, 5, 7), (2, 33, 65), (9000, 1, 1), (300, 2, 17), (1, 2, 9000), (0, 3, 2), (3, 2, 0)]
    for shape in shapes + gpu.if_real([(70_000, 3, 5), (5, 3, 70_000), (700, 300, 33), (12, 1, 300_000)]):
        feeds = {"x": random.normal(size=shape)}
        if 0 in shape:
            assert not any(found.any() for found in compared.programs[0](feeds)[: len(every)])
        else:
            compared.check(feeds)


@cases("width", [20, 100, 3000], [2, 20, 32, 33, 100, 1024, 3000, 50_000])
def test_rows_of_several_passes(gpu, width):
    x = placeholder("x", [M, width], "float64")
    centred = F.exp(x) - F.mean(F.exp(x), -1, keepdims=True)
    compared = Compared({"softmax": F.softmax(x), "standardised": centred / F.norm(centred, axis=-1, keepdims=True)})
    for rows in [1, 7, *gpu.if_real([333])]:
        compared.check({"x": np.random.default_rng(0).normal(size=(rows, width))})


def test_scatter_add(gpu):
    values, ids = placeholder("values", [M, N, 3], "float32"), placeholder("ids", [M, N], "int32")
    table = placeholder("table", [K], "float32")
    sums = {"all together": index.scatter(values, ids, 0, K), "for each group": index.scatter(values, ids, 1, K)}
    compared, random = Compared(sums, [table]), np.random.default_rng(0)
    shapes = [(1, 1, 1), (3, 40, 7), (1, 257, 500), (2, 600, 40), (2, 0, 3)]
    for groups, each, size in shapes + gpu.if_real([(4, 50_000, 30_000), (300, 300, 300)]):
        drawn = random.integers(size, size=(groups, each))
        drawn[random.random(drawn.shape) < 0.4] = size // 2  # as frequent as padding
        # Sums of small integers are exact in any order, so that no row can go missing unnoticed.
        whole, feeds = random.integers(-9, 9, (groups, each, 3)), {"ids": drawn, "table": np.zeros(size)}
        compared.check({"values": whole, **feeds}, tolerance=0)
    compared.check({"values": random.normal(size=(1, 300, 3)), "ids": np.ones((1, 300)), "table": np.zeros(2)}, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_matmuls_of_every_layout(gpu, dtype, monkeypatch):
    layouts = {"mk": [M, K], "km": [K, M], "kn": [K, N], "nk": [N, K], "k": [K], "bmk": [3, M, K], "kbn": [K, 3, N]}
    layouts |= {"bmhk": [3, M, 2, K], "bnhk": [3, N, 2, K]}
    inputs = {name: placeholder(name, shape, dtype) for name, shape in layouts.items()}
    formulas = [f"{a},{b}->{c}" for a in ("mk", "km") for b in ("kn", "nk") for c in ("mn", "nm")]
    formulas += ["mk,k->m", "k,kn->n", "k,k->", "mk,km->m", "bmk,kbn->bmn", "bmk,kbn->mbn", "bmhk,bnhk->bhmn"]
    values = {one: einsum(one, *map(inputs.get, one.partition("->")[0].split(","))) for one in formulas}
    cuda = backend("cuda").compile(list(values.values()))
    monkeypatch.setattr(gemm, "MAX_MATRICES", 6)
    shapes = [(1, 1, 1), (5, 7, 3), (4, 8, 12), (1, 9, 2), (3, 1, 5), (0, 5, 3), (4, 0, 3), (4, 5, 0), (2, 3, 4)]
    random = np.random.default_rng(0)
    for m, n, k in shapes + gpu.if_real([(257, 300, 1001), (64, 64, 32)]):
        if (m, n, k) == shapes[-1]:
            monkeypatch.setattr(gemm, "MAX_MATRICES", 2)
        size = {"m": m, "n": n, "k": k, "b": 3, "h": 2}
        feeds = {name: random.normal(size=[size[axis] for axis in name]).astype(dtype) for name in layouts}
        for formula, found in zip(formulas, cuda(feeds), strict=True):
            a, b = map(feeds.get, formula.partition("->")[0].split(","))
            wanted = np.asarray(np.einsum(formula, a.astype(float), b)).astype(dtype)
            assert_near(found, wanted, 100 * np.finfo(dtype).eps, f"{formula} with {size}")


def test_transposes_and_attention_heads_are_not_copied(machine, monkeypatch):
    monkeypatch.setattr(buckets, "roundable_symbols", lambda nodes: set())  # or the inputs would be padded first
    q, w = placeholder("q", [M, N, 2, 4]), placeholder("w", [5, 8])
    values = {"scores": einsum("bqhd,bkhd->bhqk", q, q), "linear": F.reshape(q, [M, N, 8]) @ w.T}
    compared, before = Compared(values), machine.counts.copy()
    compared.check({"q": np.arange(96.0).reshape(3, 4, 2, 4), "w": np.arange(40.0).reshape(5, 8)}, 1e-6)
    done = machine.counts - before
    assert (done["matmuls"], done["listed matmuls"]) == (4, 2)
    (prepared,) = compared.programs[0]._prepared.values()
    # Outputs may be moved into place, but no kernel may read an input.
    assert not any(one in prepared._inputs for launch in prepared.lowered.sources for one in launch.reads())


def test_matmuls_that_strides_cannot_describe_or_that_sit_in_loops(gpu):
    x, w = placeholder("x", [M, N, 2, 4], "float64"), placeholder("w", [4, 4], "float64")
    heads = placeholder("heads", [M, 2, 4, 4], "float64")

    def step(slices, states):
        return [
            F.tanh(einsum("bhij,bhjk->bhik", states[0], F.transpose(heads, [0, 1, 3, 2])) + slices[0][..., None])
        ], []

    values = {
        "no adjacent elements": x[:, 0, :, 0] @ w[:2],
        "repeated rows": F.broadcast_to(w[0], [M, 4]) @ w,
        "in a loop": scan(step, [x], [heads], axis=1, reverse=True)[0][0],
    }
    random = np.random.default_rng(0)
    shapes = {"x": (3, 5, 2, 4), "w": (4, 4), "heads": (3, 2, 4, 4)}
    Compared(values).check({name: random.normal(size=shape) for name, shape in shapes.items()})


@pytest.mark.parametrize("is_strided", [False, True])
def test_a_loops_weights_are_copied_once_and_only_if_cublas_cannot_read_them(gpu, is_strided):
    x, w = placeholder("x", [M, N, 4], "float64"), placeholder("w", [4, 4, 2], "float64")
    weights = w[..., 0] if is_strided else F.reshape(w, [8, 4])[:4]
    (last,), _ = scan(lambda slices, states: ([F.tanh(states[0] @ weights + slices[0])], []), [x], [x[:, 0]], axis=1)
    operations = Lowered(Computation([last]).through(*TARGET.passes)).operations
    (loop,) = (one for one in operations if isinstance(one, Loop))
    assert any(buffer.backing == w.op for buffer in loop.reads()) != is_strided
    random = np.random.default_rng(0)
    Compared({"last": last}).check({"x": random.normal(size=(3, 5, 4)), "w": random.normal(size=(4, 4, 2))})


@pytest.mark.parametrize(("precision", "most"), [("bfloat16", 1e-2), ("tf32", 1.5e-3)])
def test_a_precision_rounds_the_operands_of_matmuls_and_nothing_else(gpu, precision, most):
    cuda = backend("cuda")
    if precision not in cuda.precisions:
        pytest.skip(f"{cuda.device.card} has no {precision}")
    a, b = placeholder("a", [256, 512]), placeholder("b", [512, 256])
    random = np.random.default_rng(0)
    feeds = {"a": random.normal(size=a.shape).astype("float32"), "b": random.normal(size=b.shape).astype("float32")}
    exact = feeds["a"].astype(float) @ feeds["b"]
    full, fast = (one.compile([a @ b])(feeds)[0] for one in (cuda, cuda.with_precision(precision)))
    errors = [np.abs(found - exact).max() / np.abs(exact).max() for found in (full, fast)]
    assert errors[0] < 1e-5, "full precision has lost bits; is TF32 forced on?"
    assert errors[1] > 1e-5, "cuBLAS did not use tensor cores"
    assert errors[1] < most
    assert fast.dtype == np.float32


@cases("seed", range(2), range(24))
def test_random_graphs(gpu, seed):
    assert_agrees(RandomGraph(seed), backend("cuda"), BATCHES if gpu.is_real else BATCHES[:2])
