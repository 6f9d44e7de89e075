"""`pytest -m gpu` must start with only the extras that the manual names."""

import subprocess
import sys
from pathlib import Path

import pytest

ABSENT = "fastapi mlflow mpi4py onnx onnxruntime optuna PIL playwright pyarrow soundfile tensorboardX uvicorn"


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_other_extras():
    script = f"import sys, pytest; sys.modules |= dict.fromkeys({ABSENT.split()}); sys.exit(pytest.main())"
    command = [sys.executable, "-c", script, "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert {line.split("/")[1] for line in done.stdout.splitlines() if "::" in line} == {"cuda"}
