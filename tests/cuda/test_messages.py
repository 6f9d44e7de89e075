"""What a user is told when there is no usable GPU, and which device `auto` picks."""

import sys

import pytest

from engine import backends
from engine.backends import backend, base
from engine.backends.cuda import libraries
from tests.cuda.stand_in import stand_in
from tests.cuda.stand_in.cupy import StatusError
from tests.runner.projects import ramp, sets


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    base.warn_once.cache_clear()


@pytest.fixture
def fresh(machine, monkeypatch):
    """Gives a stand-in that no back end has opened."""
    with monkeypatch.context() as patch:

        def install(**options):
            _, found = stand_in(**options)
            patch.setattr(libraries, "load", lambda: found)
            return found

        yield install


def failing(error):
    def fail(*arguments):
        raise error

    return fail


def test_no_cupy(runner, monkeypatch):
    monkeypatch.setattr(libraries, "load", libraries.load.__wrapped__)
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    assert 'pip install "gradspec[cuda12]"' in runner("train", ramp(), "--device", "cuda", status=2).err


@pytest.mark.parametrize(("status", "advice"), [(35, "update the driver"), (100, "CUDA_VISIBLE_DEVICES")])
def test_no_driver_or_no_gpu(runner, fresh, status, advice):
    fresh().cuda.runtime.getDeviceCount = failing(StatusError(status))
    assert advice in runner("train", ramp(), "--device", "cuda", status=2).err


def test_no_cublas(runner, fresh):
    fresh().cublas.create = failing(RuntimeError("libcublas.so.12 was not found"))
    err = runner("train", ramp(), "--device", "cuda", status=2).err
    assert "libcublas.so.12" in err
    assert "[cuda12]" in err


def test_a_gpu_that_is_too_old(runner, fresh):
    fresh(architecture=35)
    assert "compute capability is 3.5" in runner("train", ramp(), "--device", "cuda", status=2).err


def test_a_wrong_index(gpu, runner):
    assert (
        "there is no GPU cuda:99; choose from cuda:0 (" in runner("train", ramp(), "--device", "cuda:99", status=2).err
    )


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cuda:N", "cuda0", "gpu"])
def test_a_malformed_name(runner, name):
    assert "choose from auto, cpu, cuda, cuda:N" in runner("train", ramp(), "--device", name, status=2).err


def test_too_little_memory(gpu, runner):
    huge = sets("parameters.w.shape=[1000000]", "graph.y=x * sum(tanh((w[:, None] + 1) @ w[None, :]))")
    err = runner("train", ramp(), "--device", "cuda", *huge, status=2).err
    assert "has too little memory" in err
    assert "train.batch" in err
    runner("train", "ramp.yaml", "--device", "cuda")


def test_auto_takes_a_usable_gpu(machine, runner, monkeypatch):
    monkeypatch.setattr(backends, "_may_have_gpu", lambda: True)
    assert "on cuda:0" in runner("train", ramp(), "--device", "auto").err


def test_auto_falls_back_and_says_why(fresh, monkeypatch, capsys):
    monkeypatch.setattr(backends, "_may_have_gpu", lambda: True)
    fresh().cuda.runtime.getDeviceCount = failing(StatusError(35))
    assert backend("auto").name == "cpu"
    assert "driver" in capsys.readouterr().err


def test_a_device_without_bfloat16_says_so_once(fresh, capsys):
    fresh(architecture=75)
    for device in ("cuda", "reference"):
        assert [backend(device).with_precision("bfloat16").precision for _ in range(2)] == ["full"] * 2
        assert capsys.readouterr().err.count("computed in float32") == 1
