"""One mechanism a test, from the simplest up. On new hardware, the first that fails says where to look."""

import numpy as np
import pytest

import engine
from engine.backends import backend
from engine.backends.cuda import program
from engine.core import sizes
from engine.core.computation import Update
from engine.core.errors import BadValue, EngineError, Origin, located
from engine.core.parameters import Variable
from engine.ops.leaves import placeholder
from engine.ops.scan import scan
from tests.compiler.random_graphs import F
from tests.cuda.support import Compared

X = placeholder("x", [sizes.BATCH, 3], "float64")
FEEDS = {"x": np.arange(12.0).reshape(4, 3) / 7}


def variable(values):
    found = Variable("v", np.shape(values), np.dtype("float64"))
    found.assign(values)
    return found


@pytest.mark.parametrize("count", [0, 5, 2_000_000])
def test_bytes_are_uploaded_and_downloaded(gpu, count):
    device, values = backend("cuda").device, np.arange(count, dtype="int32")
    with device:
        memory = device.allocate(values.nbytes, "a test")
        device.write(memory.ptr, values)
        assert np.array_equal(device.read(np.empty_like(values), memory.ptr), values)


def test_a_kernel_is_built_and_launched(gpu):
    Compared({"2x + 1": 2 * X + 1}).check(FEEDS)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integers_wrap_round_and_floats_beyond_them_give_the_least(gpu, dtype):
    x, f, limits = placeholder("x", [6], dtype), placeholder("f", [6], "float32"), np.iinfo(dtype)
    values = {"hash": (x * 107 + 45) % 100, "sign": x * 64 > 0, "undone": x * 64 // 64, "order": x + 1 > x}
    values |= {"square": x * x % 100, "abs": abs(x) < 0, "negated": -x > 0, "sum": x.sum() < 0, "cast": f.astype(dtype)}
    feeds = {
        "x": [0, 3, limits.max // 3, limits.max, limits.max, limits.min],
        "f": [np.nan, np.inf, 3e19, -3e19, -1.5, 7.9],
    }
    Compared(values).check(feeds, tolerance=0)
    on_cpu, wanted = (backend(one).compile(list(values.values()))(feeds) for one in ("cpu", "reference"))
    assert [one.tolist() for one in on_cpu] == [one.tolist() for one in wanted]
    assert wanted[-1].tolist() == [0 if dtype == "int8" else limits.min] * 4 + [-1, 7]


def test_independent_launches_are_grouped(gpu):
    arrays = {f"x{size}": np.random.default_rng(size).normal(size=size) for size in (300, 301, 9000, 20000)}
    inputs = [placeholder(name, array.shape, "float64") for name, array in arrays.items()]
    compared = Compared({f"{what} {x}": y for x in inputs for what, y in [("sum", (x * x).sum()), ("exp", F.exp(x))]})
    before = 0 if gpu.is_real else gpu.machine.counts["launches"]
    compared.check(arrays)
    assert gpu.is_real or gpu.machine.counts["launches"] - before == 2 * 2  # it is run twice


def test_a_matmul_goes_to_cublas(gpu):
    Compared({"x xᵀ": X @ X.T}).check(FEEDS)


def test_results_feed_the_next_program_before_they_are_read(gpu):
    cuda = backend("cuda")
    step, value = cuda.compile([2 * X + 1]), FEEDS["x"]
    started = [value := step.start({"x": value})[0] for _ in range(3)]
    joined = cuda.concatenate([one.reshape(-1, 3) for one in started])[2:]
    wanted = np.concatenate([(FEEDS["x"] + 1) * 2**count - 1 for count in (1, 2, 3)])[2:]
    np.testing.assert_allclose(step({"x": joined})[0], 2 * wanted + 1)


@pytest.mark.parametrize("hurried", [False, True])
def test_a_batch_does_not_overwrite_the_one_before(gpu, hurried, monkeypatch):
    if not gpu.is_real:
        monkeypatch.setattr(gpu.machine, "hurries_uploads", hurried)
    step = backend("cuda").compile([2 * X + 1])
    batches = [np.full((1 + number % 3, 3), float(number)) for number in range(12)]
    for batch, (found,) in zip(batches, [step.start({"x": batch}) for batch in batches], strict=True):
        assert np.array_equal(found, 2 * batch + 1)


def test_outputs_and_updates_all_see_the_old_values(gpu):
    square = np.arange(9.0).reshape(3, 3)
    a, b = variable(square), variable(-square)
    (last,), _ = scan(lambda xs, states: ([states[0] @ a.tensor + xs[0]], []), [X[:, :, None]], [X], axis=1)
    values = {"x": np.ones((2, 3))}
    (wanted,) = backend("reference").compile([last])(values)
    updates = [Update(a, b.tensor.T), Update(b, a.tensor + 1)]
    assert np.array_equal(backend("cuda").compile([last], updates)(values)[0], wanted)
    assert np.array_equal(a.numpy(), -square.T)
    assert np.array_equal(b.numpy(), square + 1)


def test_a_variable_follows_whoever_uses_it(gpu):
    v = variable([1.0, 2.0])
    double, add = backend("cuda").compile([], [Update(v, v.tensor * 2)]), [Update(v, v.tensor + 1)]
    on_cpu, on_reference = backend("cpu").compile([], add), backend("reference").compile([], add)
    for step in (on_cpu, double, on_cpu, double, on_reference, double):
        step({})
    assert v.values.tolist() == [22, 30]
    v.storage[0] = 5
    double({})
    assert v.numpy().tolist() == [10, 60]
    double({})
    v.assign([3, 4])
    double({})
    assert v.numpy().tolist() == [6, 8]


@pytest.mark.parametrize("index", [5, -6, 2**31 - 1])
def test_an_index_out_of_range_is_refused_and_not_wrapped(gpu, index):
    ids = placeholder("ids", [sizes.BATCH], "int32")
    with located(Origin("rows", "take")):
        rows = backend("cuda").compile([variable(np.ones((5, 3))).tensor[ids]])
    with pytest.raises(BadValue, match=f"index {index} ") as raised:
        rows({"ids": [0, index, 1]})
    assert raised.value.origin.entry == "rows"
    assert rows({"ids": [4, -5]})[0].sum() == 6


@engine.custom_op()
def checked_root(x):
    if (x < 0).any():
        raise ValueError("negative")
    return np.sqrt(x)


def test_a_plugin_runs_inside_a_loop_and_its_error_comes_out(gpu):
    finals, _ = scan(lambda xs, states: ([checked_root(states[0] + xs[0])], []), [X], [0.0], axis=1)
    roots = backend("cuda").compile(finals)
    with pytest.raises(EngineError, match="checked_root raised ValueError: negative"):
        roots({"x": [[1, -9, 0]]})
    assert roots({"x": [[1, 3, 7], [0, 16, 12]]})[0].tolist() == [3, 4]


def test_a_plugin_may_run_a_program_of_its_own(gpu):
    inner = backend("cuda").compile([2 * X + 1])
    nested = engine.custom_op()(lambda x: inner({"x": x})[0])
    (found,) = backend("cuda").compile([nested(square := X @ X.T @ X) + square])(FEEDS)
    np.testing.assert_allclose(found, 3 * FEEDS["x"] @ FEEDS["x"].T @ FEEDS["x"] + 1)


def test_counters_widen_for_huge_arrays(gpu, monkeypatch):
    monkeypatch.setattr(program, "MAX_NARROW", 5)
    Compared({"softmax": F.softmax(X), "columns": F.sum(F.exp(X), 0), "transpose": X.T + 1}).check(FEEDS)
    assert any(wide for _, wide in backend("cuda").device._functions)


def test_graphs_replay_with_new_feeds_round_host_operators_and_after_memory_moves(gpu, monkeypatch):
    monkeypatch.setattr(program, "MAX_GRAPHS", 2)

    def mixed(x):
        return F.tanh(x @ x.T) @ x

    compared = Compared({"value": mixed(checked_root(mixed(X)))})
    device, random = backend("cuda").device, np.random.default_rng(0)
    for number, rows in enumerate([2, 3, 4] * 5):
        if number == 6:
            with device:
                device.arena(device._arena_size + 1)
        compared.check({"x": random.uniform(size=(rows, 3))})
    (prepared,) = compared.programs[0]._prepared.values()
    assert [layout.plan.is_captured for layout in prepared._layouts.values()] == [True, True, False]
