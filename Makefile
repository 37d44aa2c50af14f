PYTHON ?= python3
BIN := .venv/bin
LOCK := requirements.lock
# uv finds or fetches the Python that .python-version names. Where there is no uv, any Python installs one in .uv.
OWN_UV := $(if $(shell command -v uv),,.uv/bin/uv)
UV := $(or $(OWN_UV),uv)
INSTALL = $(UV) pip install --python $(BIN)/python $(COMPILE) --constraints $(LOCK) --build-constraints $(LOCK)
# Compiling every library takes a minute, so the tests leave Python to compile those that they import, once.
run notebook setup: COMPILE := --compile-bytecode
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run notebook test test-quick lint setup upgrade

run: setup  ## Serve the app on the demo lightcone. Pass options as ARGS="my.h5 --port 8000".
	$(BIN)/eorlab serve $(ARGS)

notebook: setup  ## Open the example notebooks in JupyterLab.
	$(INSTALL) --editable ".[notebook]"
	$(BIN)/jupyter lab notebooks

test: .venv/test-installed  ## Run every test.
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick:  ## Run the tests that are not marked slow or browser.
	@$(MAKE) test ARGS="-m 'not slow and not browser' $(ARGS)"

lint: .venv/test-installed  ## Check style, types and the direction of imports.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

upgrade: | $(OWN_UV)  ## Move the lock to the latest release of everything.
	$(UV) pip compile pyproject.toml --all-extras --group install --group test --universal --upgrade --quiet \
		--python-version $$(cat .python-version) --no-header --no-annotate --output-file $(LOCK)

.uv/bin/uv:
	@$(PYTHON) -m venv .uv && .uv/bin/python -m pip install --quiet --constraint $(LOCK) uv \
		|| { echo "Install uv (https://docs.astral.sh/uv/), and run this again." >&2; exit 1; }

.venv/created: .python-version | $(OWN_UV)
	@$(UV) venv --quiet --clear .venv \
		|| { echo "Install Python $$(cat .python-version), which uv could not find or fetch, and run this again." >&2; exit 1; }
	@touch $@

.venv/installed: .venv/created pyproject.toml $(LOCK) | $(OWN_UV)
	$(INSTALL) --editable .
	@touch $@

.venv/test-installed: .venv/installed
	$(INSTALL) --editable . --group test
	@touch $@
