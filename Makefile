PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: setup demo test coverage lint docs defaults bench results test-slow test-examples test-ray test-types test-lowest test-old-server test-cpu-wheel test-jax test-wheel pins

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/tfagents-lite train dqn CartPole-v1 --seed 0

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow and not ray" --ignore tests/test_examples.py --ignore tests/typing

# These take every agent through whole jobs, settings, devices and crashes.
# They run in three parts, since a process keeps all that it has compiled.
SLOW := $(BIN)/pytest --numprocesses 2 --dist worksteal -m "slow and not ray"
SLOW_AGENTS := tests/agent tests/algorithms
SLOW_LOOPS := tests/envs tests/experience tests/running
test-slow: setup
	$(SLOW) $(SLOW_AGENTS)
	$(SLOW) $(SLOW_LOOPS)
	$(SLOW) $(addprefix --ignore=,$(SLOW_AGENTS) $(SLOW_LOOPS))

# Lists the lines of the package that no test reaches. It runs the slow and the Ray tests too.
# It cannot see into Ray's workers, forks, or functions that AutoGraph has rewritten.
coverage: setup
	$(BIN)/coverage erase
	PYTEST_ADDOPTS="--cov --cov-append --cov-report=" $(MAKE) test test-slow test-ray
	$(BIN)/coverage report --show-missing --skip-covered

# These train every example to its score.
test-examples: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/test_examples.py

# These start real Ray clusters, which takes minutes.
test-ray: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m ray

# Runs mypy and pyright on a user's program.
test-types: setup
	$(BIN)/pytest tests/typing

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/mkdocs build --strict

# Writes each agent's settings into its page, and into the stub that editors read.
defaults: setup
	$(BIN)/python -m benchmarks.defaults
	$(BIN)/python -m tools.stubs

# Servers are usually older than the exporter. This environment has only TensorFlow 2.18.
.venv-old/ready: | setup
	$(BIN)/uv venv --quiet --clear --python $(or $(OLD_PYTHON),$(PYTHON)) .venv-old
	$(INSTALL) --python .venv-old/bin/python "tensorflow-cpu==2.18.*"
	touch $@

test-old-server: .venv-old/ready
	OLD_TENSORFLOW_PYTHON=.venv-old/bin/python $(BIN)/pytest tests/serving/test_old_server.py

# The wheel without CUDA exports XLA's interface under another name, as those for macOS and ARM do.
.venv-cpu/ready: constraints.txt | setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target .venv-cpu --no-deps \
		$$(sed -n 's/^tensorflow==/tensorflow-cpu==/p' constraints.txt)
	touch $@

test-cpu-wheel: .venv-cpu/ready
	PYTHONPATH=$(CURDIR)/.venv-cpu $(BIN)/pytest -m "not slow" tests/running/test_bridge.py

# gymnax needs an older Gymnasium. Pgx's wheel has a package named tests, which would hide ours.
.venv-jax/ready: pyproject.toml constraints.txt | setup
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) .venv-jax
	grep -v '^gymnasium=' constraints.txt > .venv-jax/constraints.txt
	$(INSTALL) --python .venv-jax/bin/python --constraint .venv-jax/constraints.txt --editable ".[jax]" \
		pytest pytest-timeout pytest-xdist
	rm -rf .venv-jax/lib/*/site-packages/tests
	touch $@

test-jax: .venv-jax/ready
	.venv-jax/bin/pytest --numprocesses 2 --dist worksteal tests/jax

# The lowest version of each dependency that pyproject.toml allows.
.venv-lowest/ready: pyproject.toml | setup
	$(BIN)/uv venv --quiet --clear --python $(or $(OLD_PYTHON),$(PYTHON)) .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest/bin/python --resolution lowest-direct --editable ".[box2d,mujoco,pettingzoo]" \
		"pytest>=8" "pytest-timeout>=2.3" "pytest-xdist>=3.6" "pandas>=2.2.2" "polars>=1.20" "pyarrow>=18"
	touch $@

test-lowest: .venv-lowest/ready
	.venv-lowest/bin/pytest --numprocesses 2 --dist worksteal tests/test_whole_job.py \
		tests/checkpoints/test_format.py tests/checkpoints/test_upgrade.py tests/test_savedmodels.py \
		tests/experience/test_from_table.py tests/estimation/test_intervals.py

# Installs the wheel away from the checkout and runs the README there. Try PYTHON=python3.13.
test-wheel: setup
	tests/wheel.sh $(PYTHON)

.venv-peers/ready: benchmarks/requirements.txt | setup
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) .venv-peers
	$(INSTALL) --python .venv-peers/bin/python --requirement benchmarks/requirements.txt
	touch $@

bench: .venv-peers/ready .venv-jax/ready
	$(BIN)/python benchmarks/compare.py --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/costs.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/speed_report.py

results: .venv-jax/ready
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt popgym gymnasium-robotics open_spiel minigrid
	$(BIN)/python benchmarks/scores.py
	$(BIN)/python benchmarks/scores_report.py
	$(BIN)/python benchmarks/units.py
	$(BIN)/python benchmarks/breadth.py
	$(BIN)/python benchmarks/defaults_report.py
	$(BIN)/python benchmarks/logs.py
	$(BIN)/python benchmarks/logs_report.py
	$(BIN)/python benchmarks/offers.py
	$(BIN)/python benchmarks/offers_report.py
	$(BIN)/python benchmarks/games.py
	$(BIN)/python benchmarks/games_report.py
	$(BIN)/python benchmarks/signals.py
	$(BIN)/python benchmarks/signals_report.py
	.venv-jax/bin/python benchmarks/jax_envs.py --jobs 1
	$(BIN)/python benchmarks/jax_envs_report.py

pins: setup
	$(INSTALL) --python $(BIN)/python --upgrade --editable ".[dev]"
	head -n 1 constraints.txt > constraints.new
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable --exclude pip --exclude uv >> constraints.new
	mv constraints.new constraints.txt
