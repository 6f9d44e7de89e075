PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS_dev ?= dev,dev-cuda
EXTRAS_peers ?= peers
SANITIZED ?= $(filter-out %/test_zig.py,$(wildcard tests/compiler/test_*.py)) \
	tests/engine/test_operators_compiled.py tests/engine/test_step.py \
	tests/decoding/test_random_models.py::test_the_kernel_for_listed_rows_equals_plain_attention

.PHONY: demo test test-slow lint test-peers test-sanitizers pages bench

demo: $(VENV)/.product
	$(BIN)/runner train experiments/quickstart.yaml

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto -m "not slow and not peers"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n auto -m "slow and not peers"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-peers: $(VENV)/.dev $(VENV)/.peers
	$(BIN)/pytest -q -m peers

# Needs gcc on Linux. Python is not built with the sanitizers, so their library is loaded first.
test-sanitizers: $(VENV)/.dev
	ASAN_OPTIONS=detect_leaks=0:redzone=256 LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" \
	CC="env -u LD_PRELOAD gcc -fsanitize=address,undefined -fno-sanitize-recover=all" \
	$(BIN)/pytest -q --capture=sys -p tests.compiler.sanitized tests/compiler/sanitized.py $(SANITIZED)

# Regenerates docs/operators.md, engine/eager/operators.pyi and tests/specs/language.txt.
pages: $(VENV)/.dev
	$(BIN)/python -m tools.operator_page
	$(BIN)/python -m tools.operator_stub
	$(BIN)/python -m tools.language

# These two variables would pin OpenBLAS to slower kernels than the processor has.
bench: $(VENV)/.peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m experiments.benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# An editable install has no byte code, and tests and benchmarks start many processes.
$(VENV)/.dev $(VENV)/.peers: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	$(BIN)/python -m compileall -q engine specs runner
	@touch $@
