# Every target installs what it needs, without root, into .venv or the environment that VENV names.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
WORKERS ?= --numprocesses auto --maxprocesses 4 --dist worksteal
# Threads that spin while they wait would take the cores from the other test workers.
test-python test-sweeps test-pocl test-oldest: export OMP_WAIT_POLICY = passive
# To save time, the losses' other tests leave out the audit of each new kind of call.
test-sweeps: export SUREGRAD_TEST_AUDITS = 1
test-all test-sweeps: export SUREGRAD_TEST_EXAMPLES ?= 60

MAKEFLAGS += --no-print-directory
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# One stamp for each checkout, because several may share an environment.
STAMP := $(VENV)/.suregrad-$(firstword $(shell echo '$(CURDIR)' | cksum))
LIBRARY_SOURCES := pyproject.toml scripts/trainers.txt CMakeLists.txt $(shell find cmake include src -type f)
C_FILES := $(shell find include src tests examples python -name '*.[ch]' -o -name '*.cu')

.PHONY: help demo bench install test test-c test-sanitized test-python test-all test-platforms \
	test-sweeps test-fuzz test-pocl test-gpu test-oldest lint format clean
.NOTPARALLEL:

help:
	@echo 'make demo      fine-tune a language model; ARGS="--model NAME --data FILE"'
	@echo 'make bench     time the loss beside PyTorch; ARGS="--help"'
	@echo 'make test      the C and Python tests'
	@echo 'make test-all  also sanitizers, long sweeps, the fuzzer, emulated CPUs and systems, and the oldest torch'
	@echo 'make test-gpu  the tests and the benchmark of the gpu backend, on a real card'
	@echo 'make lint      clang-format, clang-tidy, ruff, mypy, import-linter and actionlint'
	@echo 'make format    rewrite the code as the formatters want it'

$(STAMP)-demo $(STAMP)-test $(STAMP)-lint: $(STAMP)-%: $(LIBRARY_SOURCES)
	@$(PYTHON) scripts/install.py '$(VENV)' $*
	@touch $@

demo: $(STAMP)-demo
	PYTHONPATH=examples '$(BIN)/python' -m finetune $(ARGS)

bench: $(STAMP)-demo
	'$(BIN)/suregrad' bench $(ARGS)

# All that the tests need, without running them.
install: $(STAMP)-test

test: test-c test-python

test-c: $(STAMP)-test
	scripts/test-c.sh native $(JOBS)

test-sanitized: $(STAMP)-test
	scripts/test-c.sh sanitized $(JOBS)

test-python: $(STAMP)-test
	'$(BIN)/python' -m pytest -q $(WORKERS) -m 'not sweep' $(ARGS)

test-sweeps: $(STAMP)-test
	'$(BIN)/python' -m pytest -q $(WORKERS) -m sweep $(ARGS)

test-all: test test-sanitized test-sweeps test-fuzz test-pocl test-platforms test-oldest

test-fuzz: $(STAMP)-test
	JOBS=$(JOBS) scripts/fuzz.sh $(ARGS)

test-platforms: $(STAMP)-test
	for platform in no-openmp clang no-avx amx aarch64 windows; do \
		scripts/test-c.sh $$platform $(JOBS) || exit; \
	done

test-pocl: $(STAMP)-test
	SUREGRAD_TEST_POCL=1 '$(BIN)/python' -m pytest -q $(WORKERS) -k pocl $(ARGS)

test-gpu: $(STAMP)-test
	'$(BIN)/python' -m pytest -q $(WORKERS) -k 'cuda and not imitated' $(ARGS)
	'$(BIN)/suregrad' bench --device cuda

.venv-oldest/.suregrad: $(LIBRARY_SOURCES) scripts/oldest.txt
	@$(PYTHON) scripts/install.py .venv-oldest test --constraint scripts/oldest.txt
	@touch $@

# Packages, C programs and the other kernel sets do not depend on torch's version, so are left out.
test-oldest: .venv-oldest/.suregrad
	SUREGRAD_TEST_ONE_ISA=1 PATH='$(CURDIR)/.venv-oldest/bin':"$$PATH" python -m pytest -q $(WORKERS) \
		-k 'not test_packaging$(foreach name,build_c_programs test_kernel_sets $(LEAVE_OUT), and not $(name))' \
		$(ARGS)

lint: $(STAMP)-lint
	@clang-format --dry-run --Werror $(C_FILES)
	scripts/check-includes.sh
	scripts/tidy.sh $(JOBS)
	ruff format --check
	ruff check
	mypy
	lint-imports --no-cache
	scripts/lint-workflows.sh

format: $(STAMP)-lint
	@clang-format -i $(C_FILES)
	ruff check --fix-only --quiet
	ruff format

clean:
	rm -rf build dist
