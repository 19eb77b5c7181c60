PYTHON ?= python3
PACKAGES := cli deployments flows tasks server presmoke runner sources reports history records \
	devices processes scheduling suites
INSTALLED := .venv/installed

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test lint bench install clean FORCE

demo: $(INSTALLED)
	NPUFLOW_HOME=$(CURDIR)/.demo/home .venv/bin/npuflow run examples/kernels --results .demo/results

test: $(INSTALLED)
	.venv/bin/pytest -q -n 2 --dist loadfile

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy $(PACKAGES)

bench: $(INSTALLED)
	.venv/bin/python benchmarks/race.py

install: $(INSTALLED)

clean:
	rm -rf .venv .demo build *.egg-info

.venv/bin/python:
	$(PYTHON) -m venv .venv

# A strict editable install links each file, so it is redone whenever the list of files changes.
.venv/files: FORCE | .venv/bin/python
	@find $(PACKAGES) -type f -not -name '*.pyc' | sort > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

$(INSTALLED): pyproject.toml constraints.txt .venv/files
	.venv/bin/pip install -q -c constraints.txt -e '.[dev]' --config-settings editable_mode=strict
	@touch $@
