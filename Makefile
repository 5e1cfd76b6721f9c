# Each target makes its own virtual environment, with the newest Python that runs here.
CANDIDATES = $(foreach dir,$(subst :, ,$(PATH)) $(HOME)/.pyenv/versions/*/bin,$(wildcard $(dir)/python3 $(dir)/python3.[1-9][0-9]))
IDENTIFY = import sys, ensurepip; v = sys.version_info; v >= (3, 11) and v[3] == "final" and print(v[1], sys.executable)
PYTHON ?= $(shell for python in $(CANDIDATES); do $$python -c '$(IDENTIFY)' 2>/dev/null; done | sort -n | tail -1 | cut -d' ' -f2-)

# Each worker holds its compiled programs, about 3 GB.
PYTEST = -m pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-oldest test-installed lint bench

demo: .venv-demo/ready
	.venv-demo/bin/python -m experiments.demo

# The workers fill the cores, where BLAS's own threads would only spin.
test test-oldest: export OMP_NUM_THREADS = 1

test: .venv-test/ready
	.venv-test/bin/python $(PYTEST)

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST) -m core

# From a wheel, with no extras, away from the checkout.
test-installed:
	cd "$$(mktemp -d)" && trap 'rm -rf "$$PWD"' EXIT && "$(PYTHON)" -m venv venv \
	&& venv/bin/python -m pip install --quiet "$(CURDIR)" \
	&& venv/bin/python -I "$(CURDIR)/experiments/demo.py"

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

bench: .venv-bench/ready
	.venv-bench/bin/python -m experiments.benchmark
	.venv-bench/bin/python -m experiments.regression
	.venv-bench/bin/python -m experiments.joint

.venv-demo/ready: INSTALL = .
.venv-test/ready: INSTALL = '.[test,lint]'
.venv-oldest/ready: INSTALL = '.[test]' jax==0.10.2
.venv-bench/ready: INSTALL = '.[bench]'

.venv-%/ready: pyproject.toml
	"$(or $(PYTHON),$(error jaxreg needs Python 3.11 or later, with venv))" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --editable $(INSTALL)
	touch $@
