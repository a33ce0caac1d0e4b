PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
LOCK := requirements.lock
# uv from PATH, or else a copy that pip installs into .uv.
LOCAL_UV := .uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
UV_PREREQUISITE := $(filter $(LOCAL_UV),$(UV))
# Zoo configs and the zoo's hook are copied at install time, even in editable mode.
INSTALL_INPUTS := pyproject.toml $(LOCK) $(wildcard zoo_configs/*.yml zoo_configs/*/*.yml sb3_rvs/zoo/hook.*)
INSTALL := "$(UV)" pip install --quiet --python $(BIN)/python --reinstall-package sb3_rvs
# uv installs no bytecode, so with this variable, each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

# The slowest tests, which would take `make test` beyond 12 minutes on two cores. `make test-slow` runs them.
SLOW_TESTS := tests/evaluation/test_offline_estimates.py tests/exploration tests/algorithms/test_value_learners.py \
	tests/envs/test_tasks.py tests/test_examples.py::test_atoms_on_pusht tests/sweeps \
	tests/zoo/test_zoo.py::test_every_config_trains_on_data_from_its_environment

.PHONY: demo test test-slow lint pytest docs install lock

demo: .venv/has-demo
	$(BIN)/sb3-rvs demo

# mypy uses one core, so it runs beside pytest.
test: install
	$(MAKE) -j 2 lint pytest

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

pytest: install
	$(BIN)/pytest -n 2 --dist worksteal $(addprefix --deselect=,$(SLOW_TESTS))

test-slow: install
	$(BIN)/pytest -n 2 --dist worksteal $(SLOW_TESTS)

# Serves the manual on localhost, and rebuilds it after each edit.
docs: .venv/has-docs
	$(BIN)/mkdocs serve

install: .venv/locked

# Keeps the pins that still satisfy pyproject.toml. LOCK_FLAGS=--upgrade moves all of them to the latest releases.
# The format is requirements.txt's, because uv.lock and pylock.toml record the URLs of the index that was used.
lock: | $(UV_PREREQUISITE)
	"$(UV)" pip compile --quiet pyproject.toml --extra dev --extra simulators --universal \
		--python-version $(shell cat .python-version) --custom-compile-command "make lock" --annotation-style line \
		--output-file $(LOCK) $(LOCK_FLAGS)

# Installs every locked package.
.venv/locked: $(INSTALL_INPUTS) | $(BIN)/python $(UV_PREREQUISITE)
	$(INSTALL) --requirements $(LOCK) --editable '.[dev,simulators]'
	touch $@

# Installs one extra, at the locked versions.
.venv/has-%: $(INSTALL_INPUTS) | $(BIN)/python $(UV_PREREQUISITE)
	$(INSTALL) --constraints $(LOCK) --editable '.[$*]'
	touch $@

# --seed adds pip, so that `pip` in the activated environment does not resolve to the system's.
$(BIN)/python: | $(UV_PREREQUISITE)
	"$(UV)" venv --quiet --seed --allow-existing --python $(PYTHON) .venv

$(LOCAL_UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet 'uv>=0.14'
