"""The commands on a GPU: against the CPU's results, repeated, resumed, and moved between devices."""

import math
from pathlib import Path

import numpy as np
import pytest

from engine.backends.cuda import GRAPHS
from engine.core.errors import BadValue
from engine.nn.losses import cross_entropy
from engine.nn.normalization import batch_norm
from engine.ops.leaves import placeholder
from engine.ops.transcendental import sqrt
from engine.optim.rules import adam, sgd
from engine.optim.settings import Clip, Decay, Settings
from experiments.benchmarks.workload import Workload
from tests.cuda.stand_in import kernels
from tests.cuda.support import assert_near
from tests.engine import training
from tests.engine.training import Trainer, assert_close, batches
from tests.runner.projects import contents, datasets, language, log, sets, table

CUDA = ("--device", "cuda")


def train(runner, out, *settings, device="cuda", resume=False):
    """A few steps of a model with dropout, clipping, lazy decay on a sparse table, and carried state."""
    short = ("train.epochs=null", "train.steps=6", "train.lr=0.01", "train.schedule=constant", "train.evaluate_every=3")
    settings = sets(*short, *settings)
    flags = ["--resume"] if resume else []
    return runner("train", language(), "--out", out, "--device", device, "--json", *settings, *flags)


def assert_same_weights(found, wanted, tolerance):
    found, wanted = (datasets(Path(folder, "last.h5")) for folder in (found, wanted))
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_near(found[name], wanted[name], tolerance, name)


def test_training_follows_the_cpu_and_checkpoints_move_both_ways(gpu, runner):
    train(runner, "cpu", device=gpu.peer)
    for out, first, second in [("up", gpu.peer, "cuda"), ("down", "cuda", gpu.peer)]:
        train(runner, out, "train.steps=3", device=first)
        train(runner, out, device=second, resume=True)
        assert [line["loss"] for line in log(out)] == pytest.approx([line["loss"] for line in log("cpu")], 1e-4), out
        assert_same_weights(out, "cpu", 1e-4)


def test_a_seed_repeats_and_resumes_to_the_bit(gpu, runner):
    train(runner, "whole")
    train(runner, "parts", "train.steps=3")
    train(runner, "parts", resume=True)
    assert_same_weights("parts", "whole", 0)
    assert contents("parts", ["best.h5", "metrics.jsonl"]) == contents("whole", ["best.h5", "metrics.jsonl"])


def test_evaluate_predict_and_gradcheck(gpu, runner):
    runner("train", table(), "--out", "run")
    found, wanted = (runner("evaluate", "run", "--json", "--device", one).json for one in ("cuda", gpu.peer))
    assert (found["loss"], found["accuracy"]) == pytest.approx((wanted["loss"], wanted["accuracy"]), 1e-5)
    found, wanted = (runner("predict", "run", "test.csv", "--device", one).out for one in ("cuda:0", gpu.peer))
    assert found == wanted
    assert runner("gradcheck", "table.yaml", "--json", *CUDA).json["passed"]


def test_precision_reaches_the_matmuls(gpu, runner):
    for out, precision in [("full", "full"), ("fast", "bfloat16")]:
        settings = sets(f"train.precision={precision}", "train.steps=3", "train.optimizer=sgd", "vars.width=256")
        err = runner("train", table(), "--out", out, *settings, *CUDA).err
    assert_same_weights("fast", "full", 1e-2)
    # At these sizes a real cuBLAS is free to choose a kernel that keeps every bit.
    if not gpu.is_real:
        assert "no bfloat16" not in err
        assert log("fast")[0]["loss"] != log("full")[0]["loss"]


@pytest.fixture(params=[12, 2000], ids=["small table", "large table"])
def _table_rows(request, monkeypatch):
    monkeypatch.setattr(training, "ROWS", request.param)


@pytest.mark.usefixtures("_table_rows")
def test_accumulated_sparse_steps_with_and_without_graphs(gpu, monkeypatch):
    def trained(device):
        trainer = Trainer(adam(), Settings(0.1, Decay(0.1)), clip=Clip(norm=1), accumulate=True, device=device)
        for number in range(6):
            assert trainer.step(batches(2), lr_factor=1 / (1 + number)).applied
        return trainer.everything()

    monkeypatch.setenv(GRAPHS, "0")
    direct = trained("cuda")
    assert_close(direct, trained("reference"))
    monkeypatch.delenv(GRAPHS)
    replays = 0 if gpu.is_real else gpu.machine.counts["replays"]
    assert_close(trained("cuda"), direct, tolerance=0)
    assert gpu.is_real or gpu.machine.counts["replays"] > replays


def normalised(table, w, words, tags):
    return {"loss": cross_entropy(batch_norm(table[words[:, 0]]) @ w, tags[:, 0])}


def test_a_step_that_is_not_finite_changes_no_state(gpu):
    trainer = Trainer(sgd(), Settings(0.1), normalised, sparse=False, device="cuda")
    first, second = batches(2)
    assert trainer.step([first]).applied
    before = {name: one.numpy() for name, one in trainer.collection.state.items()}
    trainer.collection["table"].assign(np.full((training.ROWS, training.WIDTH), np.inf))
    assert before
    assert not trainer.step([second]).applied
    assert_close({name: one.numpy() for name, one in trainer.collection.state.items()}, before, tolerance=0)


@pytest.mark.parametrize("fault", ["loss", "norm", "index"])
def test_the_device_skips_the_update_of_a_step_that_fails(gpu, fault):
    def model(table, w, words, tags):
        scale, inside = (placeholder(name, (), "float64", default=1) for name in ("scale", "inside"))
        return {"loss": training.tagger(table, w, words, tags)["loss"] * scale + sqrt((w * w).sum() * inside)}

    trainer = Trainer(adam(), Settings(0.1, Decay(0.1)), model, clip=Clip(norm=1), accumulate=True, device="cuda")
    good, bad, *others = batches(4)
    assert all(trainer.step([one]).applied for one in others)
    before = trainer.everything()
    if fault == "index":
        with pytest.raises(BadValue):
            trainer.step([bad | {"tags": bad["tags"] + training.WIDTH}, good])
    else:
        result = trainer.step([bad | ({"scale": np.inf} if fault == "loss" else {"inside": 0}), good])
        assert (result.applied, math.isfinite(result.loss)) == (False, fault == "norm")
    assert_close(trainer.everything(), before, tolerance=0)
    assert trainer.step([good]).applied
    assert not np.array_equal(trainer.values()["w"], before["w"])


def queued_without_running(machine, monkeypatch, steps):
    """What each of some steps asks of the device. The kernels and matmuls are too large to run on the stand-in."""
    monkeypatch.setattr(kernels.Kernel, "run", lambda *arguments: None)
    for step in steps:
        before, queued = machine.counts.copy(), sum(stream.queued for stream in machine.streams.values())
        step()
        yield machine.counts - before, sum(stream.queued for stream in machine.streams.values()) - queued


@pytest.mark.slow
def test_a_transformer_makes_few_calls_and_waits_once(machine, monkeypatch):
    monkeypatch.setenv(GRAPHS, "0")
    step = Workload("gpt", device="cuda", batches=1).stepping()
    _, (counts, calls) = queued_without_running(machine, monkeypatch, [step, step])
    assert counts["waits"] == 1
    assert calls <= 170  # launches, matmuls, copies and transfers


@pytest.mark.parametrize(("model", "sparse"), [(normalised, False), (training.tagger, True)])
def test_a_step_moves_only_its_batch_and_waits_only_for_the_loss(machine, model, sparse, monkeypatch):
    monkeypatch.setattr(training, "ROWS", 2000)
    trainer, (batch,) = Trainer(sgd(), Settings(0.1), model, sparse=sparse, device="cuda"), batches(1)

    def cost(action):
        before = machine.counts.copy()
        action()
        return machine.counts - before

    table_bytes = 2000 * training.WIDTH * 8
    assert cost(lambda: trainer.step([batch]))["up"] > table_bytes
    for _ in range(2):
        assert cost(trainer.everything)["down"] >= table_bytes
        assert not cost(trainer.everything)["down"]
        step = cost(lambda: trainer.step([batch]))
        assert step["waits"] == 1
        assert step["up"] + step["down"] < table_bytes / 8
        assert any(stream.queue for stream in machine.streams.values()), "the update was waited for"
