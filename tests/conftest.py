import gc
import os
import signal

# Before NumPy is imported: the arrays are small, and test processes run side by side.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tests make their own inputs, and must not find the user's.
os.environ.pop("GRADSPEC_DATA", None)
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Thousands of tests and the libraries that they import are a large heap, which no collection need search again."""
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` needs no extra but a cuda one, so it must not import the tests of the others."""
    return (
        config.option.markexpr == "gpu" and collection_path.is_file() and "cuda" not in collection_path.parts
    ) or None
