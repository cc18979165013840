# Works with the make 3.81 that macOS ships.
BIN := .venv/bin
TENSORFLOW := .venv/tensorflow
PYTEST := -m pytest -q -n 2
# Takes an environment and a selection of tests. macOS 27 is the hardest host: psutil cannot read its memory.
on_simulated_mac = MPS_SIM_MACOS=27 $(1)/python -m tests.mps_sim $(PYTEST) -m "(mps or mac) and $(2)"
SUPPORTED := import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))
CANDIDATES := $(if $(PYTHON),$(PYTHON),python3 python3.14 python3.13 python3.12 python3.11 \
	/opt/homebrew/bin/python3 /usr/local/bin/python3)

.PHONY: run install tensorflow test test-slow test-long test-newest test-oldest lint format bench

# The first sweep, on the best device here.
run: .venv/with-core
	$(BIN)/python -m runner model=resnet18 device=auto -m batch=32,64,128

install: .venv/with-core

# An environment for keras.python, and for the slow tests.
tensorflow: $(TENSORFLOW)/ready

test: .venv/with-test
	$(BIN)/python $(PYTEST)
	$(call on_simulated_mac,$(BIN),not slow and not long)

test-slow: .venv/with-dev $(TENSORFLOW)/ready
	$(BIN)/python $(PYTEST) -m "slow and not long"
	$(call on_simulated_mac,$(BIN),slow and not long)

# What CI has no time for.
test-long: .venv/with-dev $(TENSORFLOW)/ready
	$(BIN)/python $(PYTEST) -m long --timeout 0
	$(call on_simulated_mac,$(BIN),long) --timeout 0

# The tests again, in an environment with the newest torch released, or with the oldest one supported.
# ExecuTorch is left out because it fixes torch's version. pip's own constraints could hold torch back.
test-newest: TORCH := torch torchvision
test-oldest: TORCH := "torch==2.11.*" "torchvision==0.26.*"
test-newest test-oldest: test-%: | $(BIN)/pip
	$(BIN)/python -m venv .venv/$*
	PIP_CONSTRAINT=/dev/null .venv/$*/bin/python -m pip install $(TORCH) build -e ".[test,heic,keras,mlx,search,slurm,timm]"
	PIP_CONSTRAINT=/dev/null .venv/$*/bin/python -m pip install --upgrade $(TORCH)
	.venv/$*/bin/python $(PYTEST) -m "not long"
	$(call on_simulated_mac,.venv/$*/bin,not long)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/with-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: .venv/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/with-core: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e .
	@touch $@

# The extra `dev` includes `test` and `bench`.
.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e ".[$*]"
	@touch $@ $(if $(filter dev,$*),.venv/with-test .venv/with-bench)

# 2.18 is the last that tensorflow-metal loads, and needs Python 3.11 or 3.12. Later Pythons get a later one.
$(TENSORFLOW)/ready: | $(BIN)/pip
	for python in python3.12 python3.11 $(BIN)/python; do \
		"$$python" -m venv --clear $(TENSORFLOW) 2>/dev/null && break; \
	done
	@$(TENSORFLOW)/bin/python -c 'import sys; sys.exit(sys.platform == "darwin" and sys.version_info >= (3, 13))' \
		|| { echo "tensorflow-metal needs Python 3.11 or 3.12: brew install python@3.12" >&2; exit 1; }
	$(TENSORFLOW)/bin/python -m pip install "tensorflow==2.18.*; python_version < '3.13'" \
		"tensorflow; python_version >= '3.13'" \
		"tensorflow-metal==1.2.0; python_version < '3.13' and sys_platform == 'darwin'"
	@touch $@

$(BIN)/pip:
	@for python in $(CANDIDATES); do \
		if "$$python" -c '$(SUPPORTED)' 2>/dev/null; then \
			echo "Making .venv with $$("$$python" --version)"; exec "$$python" -m venv .venv; \
		fi; \
	done; \
	echo "runner needs Python 3.11 to 3.14 with venv, and none was found." >&2; \
	echo "  macOS:           brew install python@3.13, or the installer at python.org" >&2; \
	echo "  Debian, Ubuntu:  sudo apt install python3 python3-venv" >&2; \
	echo "  Have one?        make PYTHON=/path/to/python3" >&2; \
	exit 1
