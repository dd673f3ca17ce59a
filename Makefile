PYTHON ?= python3
BIN := .venv/bin
ENVS := build/env
PARALLEL := -n 2 --dist worksteal
# Spares torch.compile the set-up that pays only over many kernels.
COMPILES_LITTLE := TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS=0 TORCHINDUCTOR_VEC_ISA_OK=1
ADAPTER_EXTRAS := onnxruntime,jax,triton,transformers
OLDER_TRITONS := 3.7.1 3.8.0

# The tests start hundreds of processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs setup run test test-slow test-toolchain test-long last-caught test-adapters test-simulator test-gpu lint rules bench clean tools

run: setup ## Run the debug and smoke sweeps on the bundled kernel
	$(BIN)/pytest -m "debug or smoke"
	$(BIN)/fmha-harness check bin/libfmha.so
	@echo "To use pytest and fmha-harness in this shell: . .venv/bin/activate"

setup: .venv/installed ## Make .venv and build bin/
	$(BIN)/fmha-harness build

test: setup ## Test the harness itself
	$(BIN)/pytest $(PARALLEL) -m "not toolchain and not slow" --ignore tests/sweeps --ignore tests/adapters/libraries --ignore tests/simulator/triton_kernels --ignore tests/gpu

test-slow: setup ## The zoo's runs, and other tests that take five seconds or more
	$(BIN)/pytest $(PARALLEL) -m slow

test-toolchain: setup ## The tests that make builds of their own: CUDA, sanitizers, aarch64, the wheel
	$(BIN)/pytest $(PARALLEL) -m toolchain

test-long: setup ## Both of those, in one run
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m "slow or toolchain"

last-caught: setup ## After a change to the search: note which case catches each planted fault, for test-slow to try first
	echo {} > tests/oracle/last_caught.json
	NOTE_LAST_CAUGHT=1 $(BIN)/pytest -k catch tests/oracle/test_oracle_zoo.py tests/oracle/test_reported_faults.py \
		tests/search/test_one_path_zoo.py

test-adapters: $(ENVS)/adapters/installed ## Test the adapters on the real ONNX Runtime, JAX, Triton and flex_attention
	OMP_NUM_THREADS=1 $(COMPILES_LITTLE) $(ENVS)/adapters/bin/python -m pytest $(PARALLEL) tests/adapters/libraries

test-simulator: $(ENVS)/adapters/installed $(OLDER_TRITONS:%=$(ENVS)/triton-%/installed) ## Test the simulated GPU
	OMP_NUM_THREADS=1 $(ENVS)/adapters/bin/python -m pytest $(PARALLEL) tests/simulator/triton_kernels
	for release in $(OLDER_TRITONS); do \
		OMP_NUM_THREADS=1 $(ENVS)/triton-$$release/bin/python -m pytest $(PARALLEL) tests/simulator/triton_kernels/test_executor*.py || exit; \
	done

test-gpu: setup ## The tests that need a real NVIDIA GPU
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU here")'
	$(BIN)/pytest $(PARALLEL) tests/gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

rules: .venv/installed ## Hold the rules to plan.toml, and look for idle ones
	$(BIN)/fmha-harness plan --check plan.toml
	$(BIN)/fmha-harness rules audit

docs: .venv/installed ## Rewrite the manual's tables from the code
	$(BIN)/python docs/tables.py

bench: setup ## Measure the speed and memory targets; use an idle machine
	@status=0; for script in benchmarks/[a-z]*.py; do echo "== $$script"; $(BIN)/python $$script || status=1; done; \
		exit $$status

clean:
	rm -rf .venv build dist

tools:
	@command -v $(PYTHON) >/dev/null || \
		{ echo "$(PYTHON) is missing: install Python 3.10 or newer, or run make PYTHON=/path/to/python"; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "$(PYTHON) is older than 3.10: run make PYTHON=/path/to/a/newer/python"; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || \
		{ echo "$(PYTHON) has no venv module: install it (on Debian or Ubuntu, the python3-venv package)"; exit 1; }
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || command -v clang++ >/dev/null || \
		{ echo "a C++17 compiler is missing: install g++ or clang++, or set CXX"; exit 1; }

.venv/installed: pyproject.toml constraints.txt | tools
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[torch,dev]'
	$(BIN)/python -m compileall -q fmha_harness
	touch $@

# An environment for the heavy libraries. It borrows .venv's packages, so torch is installed only once.
site-packages = $$($(1)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
define environment
$(BIN)/python -m venv --without-pip $(@D)
echo "import site; site.addsitedir('$(call site-packages,$(BIN))')" > "$(call site-packages,$(@D)/bin)/borrowed.pth"
$(@D)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt $(1)
touch $@
endef

include field/field.mk field/old_releases.mk

$(ENVS)/triton-%/installed: .venv/installed
	$(call environment,--no-deps triton==$*)

$(ENVS)/adapters/installed: .venv/installed
	$(call environment,--editable '.[$(ADAPTER_EXTRAS)]')
