# Each target sets up what it needs in $(VENV), and compiles only for this machine.
PYTHON ?= python3
VENV ?= .venv
# A requirement such as jax==0.10.2 takes the place of the versions in constraints.txt.
JAX ?=
ARGS ?=
# These options keep `make test` short. CI runs without them; see docs/contributing.md.
SAMPLING ?= --each-choice -k 'not exhaustive' --hypothesis-profile=few
# The trainers' environments install this as jax_ops. It may be a wheel.
PACKAGE ?= -e .

GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
         | grep -E '^[0-9]+\.[0-9]+$$' | tr -d . | sort -u | sed 's/$$/-real/' | paste -sd, -)
export JAX_OPS_CUDA_ARCHITECTURES ?= $(or $(GPU),none)

# Many tests start a Python process, and without bytecode each would compile JAX again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
USES_GPU := $(and $(GPU),$(filter-out none,$(JAX_OPS_CUDA_ARCHITECTURES)))
EXTRAS := test$(if $(USES_GPU),$(shell echo ,cuda13))
NATIVE := pyproject.toml constraints.txt CMakeLists.txt $(shell find cuda -type f)
INSTALLED := $(VENV)/installed-$(JAX_OPS_CUDA_ARCHITECTURES)
# Every worker on a GPU holds its own CUDA context.
WORKERS := -n auto --maxprocesses 8 --dist worksteal
SEARCHES := $(addprefix tests/ops/,test_properties.py test_log_probs.py test_distillation.py \
              test_rnnt_loss.py test_ctc_align.py)
SANITIZED := $(SEARCHES) tests/ops/test_garbage.py
LONG := --hypothesis-profile=long -m ''

.PHONY: demo test test-all quick lint lock wheel benchmark sweep fuzz test-huge test-pretrained \
        test-processes test-benchmarks test-trainers test-maxtext sanitize-cpu sanitize-gpu

demo: $(INSTALLED)
	$(BIN)/python examples/digits.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -q $(WORKERS) $(SAMPLING) $(ARGS)

test-all: $(INSTALLED)
	$(BIN)/python -m pytest -q $(WORKERS) -m 'not (huge or pretrained or processes or benchmark)' \
	  --hypothesis-profile=all $(ARGS)

quick: $(INSTALLED)
	$(BIN)/python -m pytest -q $(WORKERS) -m quick $(ARGS)

lint: $(INSTALLED)
	$(BIN)/pip install -q ruff==0.17.8 mypy==2.5.0 clang-format==23.1.5
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find cuda tests/emulated -type f ! -name '*.txt' ! -name '*.cmake') tests/ops/*.cc
	$(BIN)/mypy

lock: | $(BIN)/python
	$(BIN)/pip install -q uv==0.13.15
	PATH="$(abspath $(BIN)):$$PATH" .ci/lock

# The wheel is for other machines, so it has the default architectures.
wheel: JAX_OPS_CUDA_ARCHITECTURES =
wheel: | $(BIN)/python
	$(BIN)/pip install -q auditwheel==6.8.2 patchelf==0.19.3.0
	rm -rf build/wheel
	$(BIN)/pip wheel --no-deps -w build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair -w dist build/wheel/*.whl

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/run.py $(ARGS)

sweep: $(INSTALLED)
	$(BIN)/python benchmarks/sweep.py $(ARGS)

fuzz: $(INSTALLED)
	$(BIN)/python -m pytest -q $(WORKERS) $(SEARCHES) tests/sharding/test_sharding_programs.py $(LONG)

test-huge: $(INSTALLED)
	$(BIN)/python -m pytest -q -m huge

test-pretrained: $(INSTALLED)
	$(BIN)/python -m pytest -q -rP -m pretrained

test-processes: $(INSTALLED)
	$(BIN)/python -m pytest -q -m processes $(ARGS)

test-benchmarks: $(INSTALLED)
	$(BIN)/pip install -q matplotlib
	$(BIN)/python -m pytest -q $(WORKERS) -m benchmark

test-trainers: .venv-trainers/installed
	.venv-trainers/bin/pytest -q $(WORKERS) tests/trainers --ignore tests/trainers/test_maxtext.py $(ARGS)

test-maxtext: .venv-maxtext/installed
	.venv-maxtext/bin/pytest -q tests/trainers/test_maxtext.py $(ARGS)

sanitize-cpu:
	JAX_OPS_SANITIZE=address,undefined JAX_OPS_CUDA_ARCHITECTURES=none \
	  $(MAKE) VENV=.venv-sanitize .venv-sanitize/installed-none
	JAX_PLATFORMS=cpu ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  .venv-sanitize/bin/python -m pytest -q $(WORKERS) $(SANITIZED) $(LONG)

# The sanitizer crashes if it follows XLA's child processes. initcheck must see every kernel's writes,
# and it reports the counter of any lax.scan, so it leaves out the test that has a loop. It also
# leaves out the tensor-core routes, which read unwritten rows and then drop them.
sanitize-gpu: $(INSTALLED)
	for tool in memcheck racecheck initcheck; do \
	  XLA_FLAGS=--xla_gpu_enable_command_buffer= XLA_PYTHON_CLIENT_ALLOCATOR=platform \
	  compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --target-processes application-only --report-api-errors no \
	    $$([ $$tool = initcheck ] || echo --kernel-name kns=jax_ops) \
	    $(BIN)/python -m pytest -q tests/ops/test_garbage.py \
	    $$([ $$tool = initcheck ] || echo tests/linear/test_tensor_cores*.py) \
	    -k "$$([ $$tool != initcheck ] || echo not looped)" || exit 1; \
	done

# A trainer pins its own JAX and Flax, so it gets an environment of its own, for the CPU.
.venv-%/installed: tests/trainers/environments/%.txt $(NATIVE)
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("Set PYTHON to a Python 3.12 or later")'
	$(PYTHON) -m venv --clear $(@D)
	JAX_OPS_CUDA_ARCHITECTURES=none $(@D)/bin/pip install -q --no-compile --no-deps -r $< $(PACKAGE)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --no-compile -e '.[$(EXTRAS)]' $(if $(JAX),'$(JAX)',-c constraints.txt)
	rm -f $(VENV)/installed-*
	touch $@
