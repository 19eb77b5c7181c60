PYTHON ?= python3
PACKAGES := cli deployments flows tasks server presmoke runner sources reports history records \
	devices processes files scheduling suites
RUNNABLE := .venv/runnable
INSTALLED := .venv/installed

# uv installs in a fraction of pip's time. Both show their progress.
UV := $(shell command -v uv)
PIP := $(if $(UV),$(UV) pip install --python .venv/bin/python --compile-bytecode,.venv/bin/python -m pip install)
EDITABLE := -c constraints.txt --config-settings editable_mode=strict -e
# As for a wheel. Where PYTHONDONTWRITEBYTECODE is set, every process would compile npuflow anew.
COMPILE := @.venv/bin/python -m compileall -q build/__editable__.npuflow-*

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test quick lint bench install clean FORCE

demo: $(RUNNABLE)
	NPUFLOW_HOME=$(CURDIR)/.demo/home .venv/bin/npuflow run examples/kernels --results .demo/results

test: $(INSTALLED)
	.ci/own-pids .venv/bin/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

quick: lint
	.ci/own-pids .venv/bin/pytest -q -n 2 --dist loadfile -m "not slow"

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy $(PACKAGES)

bench: $(INSTALLED)
	.venv/bin/python benchmarks/race.py
	.venv/bin/python benchmarks/pytest_red.py
	$(if $(DURATIONS),.venv/bin/python benchmarks/budget.py $(DURATIONS) faults)

install: $(INSTALLED)

clean:
	rm -rf .venv .demo build *.egg-info

.venv/bin/python:
	$(PYTHON) -m venv .venv

# A strict editable install links each file, so it is redone whenever the list of files changes.
.venv/files: FORCE | .venv/bin/python
	@find $(PACKAGES) -type f -not -name '*.pyc' | sort > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

$(RUNNABLE): pyproject.toml constraints.txt .venv/files
	$(PIP) $(EDITABLE) '.[example]'
	$(COMPILE)
	@touch $@

$(INSTALLED): pyproject.toml constraints.txt .venv/files
	$(PIP) -q $(EDITABLE) '.[dev]'
	$(COMPILE)
	@touch $(RUNNABLE) $@
