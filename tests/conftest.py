import fnmatch
import gc
import os
import re
import signal
import warnings
from pathlib import Path

import pytest

# Before NumPy is imported: the arrays are small, and test processes run side by side.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tests make their own inputs, and must not find the user's.
os.environ.pop("GRADSPEC_DATA", None)
# Kernels and encoded data are cached in the checkout. Both caches are safe for processes that share them.
CACHE = str(Path(__file__).parents[1] / ".test_cache")
os.environ.setdefault("XDG_CACHE_HOME", CACHE)
os.environ.setdefault("WIN_PD_OVERRIDE_LOCAL_APPDATA", CACHE)  # what platformdirs reads on Windows
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.engine.checks", "tests.compiler.random_graphs")
pytest_plugins = ["tests.command_fixtures"]  # which also registers the input types

PRIMITIVES = "(elementwise|reductions|shapes|indexing|products|scans)-float64"
# The tests that `make test` leaves to `make test-slow`, by the start of their path and name. Each value says which
# cases stay in `make test`: the first so many, or those whose parameters match. Every feature keeps some test there.
SLOW = {
    # More cases of a kind
    "compiler/test_convolutions.py::test_the_results": "uneven|transposed|strided",
    "compiler/*::test_every_layout": "2-float32",
    "compiler/test_random_graphs.py::test_compiled": 5,
    "compiler/test_random_graphs.py::test_each_pass": 5,
    "cuda/test_experiments.py::test_every_kernel_compiles": "quickstart",
    "cuda/test_experiments.py::test_first_steps": 0,
    "cuda/test_kernels.py::test_reductions_along_any_axes": 0,
    "cuda/test_operators.py::test_every_kernel_compiles": 0,
    "cuda/test_operators.py::test_float32": "scans",
    "cuda/test_training.py::test_a_seed_repeats": 0,
    "cuda/test_training.py::test_training_follows_the_cpu": 0,
    "cuda/test_training.py::test_accumulated": 1,
    "decoding/test_generate.py::test_the_text_is_right": "attention-|windowed-reference|not causal",
    "decoding/test_random_models.py::test_a_beam_as_wide": 3,
    "decoding/test_random_models.py::test_a_narrow_beam": 1,
    "decoding/test_random_models.py::test_it_gives_the_tokens": 3,
    "decoding/test_random_models.py::test_plain_arrays": 7,
    "decoding/test_specs.py::test_a_loss_may_use": 0,
    "decoding/test_specs.py::test_a_model_learns": 0,
    "engine/test_compositions.py::": 3,
    "engine/test_operators_compiled.py::test_compiled": PRIMITIVES,
    "engine/test_slices.py::test_every_slice": 2,
    "engine/test_slices.py::test_slices_of_slices": 1,
    "fuzz/test_fuzz.py::test_mutated": "csv|spec-loader",
    "manual/test_examples.py::test_page": "README|python|training|data",
    "runner/test_commands.py::test_every_experiment": "quickstart|ud-parser|resnet",
    "runner/test_commands.py::test_generate_continues": "true-stream",
    "runner/test_commands.py::test_refusals": 3,
    "runner/test_damaged_state.py::test_a_checkpoint_that_contradicts": 3,
    "runner/test_dynet.py::test_nine_steps": 2,
    "runner/test_init.py::test_json_lines_text": 0,
    "runner/test_onnx.py::test_a_parser": 0,
    "runner/test_onnx.py::test_a_transformer": 0,
    "runner/test_pretrained.py::test_a_faulty_model": 4,
    "runner/test_pretrained.py::test_gradients": 1,
    "runner/test_resume.py::test_a_change_is_refused": 1,
    "runner/test_resume.py::test_a_folder_without_locks": 1,
    "specs/test_operator_faults.py::test_faults_are_located": 20,
    # Zig, which first builds each system's C library
    "compiler/test_zig.py::test_it_builds_for": 0,
    "compiler/test_zig.py::test_its_cache": 0,
    "compiler/test_zig.py::test_its_kernels": 0,
    "compiler/test_zig.py::test_processes": 0,
    # Large inputs
    "data/*::test_a_line_may_have_64": 0,
    "data/*::test_memory_does_not_grow": 0,
    "runner/test_hdf5.py::test_a_vocabulary_of_a_million": 0,
    "runner/test_treebanks.py::test_a_sentence_too_long": 0,
    "specs/test_limits.py::test_block_depth": 0,
    "specs/test_limits.py::test_long_chains": 0,
    # Several processes, or runs that are killed
    "runner/test_commands.py::test_a_terminal": 0,
    "runner/test_parallel.py::test_a_failed_rank": 0,
    "runner/test_parallel.py::test_an_error_on_all_ranks": 0,
    "runner/test_parallel.py::test_carried_state": 0,
    "runner/test_resume.py::test_a_file_size_limit": 0,
    "runner/test_resume.py::test_sigkill": 0,
    "runner/test_saved_state.py::test_a_run_with_both": 0,
    "runner/test_sweep.py::test_a_stopped_and_a_killed": 0,
    "runner/test_sweep.py::test_failed_runs": 0,
}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    is_whole_suite = config.args_source is config.ArgsSource.TESTPATHS and config.option.markexpr != "gpu"
    for pattern, quick in SLOW.items():
        matches = re.compile(fnmatch.translate(f"tests/{pattern}*")).match
        found = [item for item in items if matches(item.nodeid)]
        if is_whole_suite and not found:
            warnings.warn(f"no test matches {pattern} of SLOW in tests/conftest.py", stacklevel=1)
        slow = found[quick:] if isinstance(quick, int) else [x for x in found if not re.search(quick, x.callspec.id)]
        for item in slow:
            item.add_marker("slow")


def pytest_collection_finish():
    """Thousands of tests and the libraries that they import are a large heap, which no collection need search again."""
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` needs few extras, so it must not import the tests of the others, nor their conftest.py."""
    own = Path(__file__).with_name("cuda")
    if config.option.markexpr == "gpu" and not (
        collection_path.is_relative_to(own) or own.is_relative_to(collection_path)
    ):
        return True
