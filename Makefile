# Each target sets up what it needs in .venv.

PYTHON ?= python3
ARCH ?= sm_90
BIN := .venv/bin
CRATES := --manifest-path src/rutile/crates/Cargo.toml
PREPARED := $(CURDIR)/.prepared
# Runs a command with a recent Rust on its PATH, which is fetched into .venv if the machine has none.
WITH_RUST := scripts/with-rust

.PHONY: demo test test-slow lint bench prepare test-prepared setup

demo: setup
	$(WITH_RUST) $(BIN)/rutile demo

test: setup
	$(WITH_RUST) $(BIN)/pytest -n auto -m 'not slow' $(PYTEST_FLAGS)

test-slow: setup
	$(WITH_RUST) $(BIN)/pytest -n auto -m slow $(PYTEST_FLAGS)

# cudarc is told a version, or it would ask any nvcc on the PATH, and fail on one that it does not know.
lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(WITH_RUST) cargo fmt $(CRATES) --all --check
	$(WITH_RUST) rustfmt --edition 2024 --check $$(find src benchmarks tests scripts examples -name '*.rs' -not -path 'src/rutile/crates/*')
	CUDARC_CUDA_VERSION=13000 $(WITH_RUST) cargo clippy $(CRATES) --target-dir .venv/cargo --workspace --features rutile-core/vulkan --quiet -- -D warnings
	RUSTFLAGS='--cfg rutile_device' $(WITH_RUST) cargo clippy $(CRATES) --target-dir .venv/cargo-device -p rutile-core --quiet -- -D warnings

bench: setup
	$(WITH_RUST) $(BIN)/rutile bench

# On a machine with Rust: compiles all that the tests and the benchmark launch into .prepared.
prepare: setup
	rm -rf "$(PREPARED)"
	RUTILE_CACHE="$(PREPARED)" RUTILE_PREBUILD=$(ARCH),cpu $(WITH_RUST) $(BIN)/pytest -n auto -m 'not needs_rust'
	cd "$(PREPARED)" && rm -rf cargo locks support toolchains

# On a GPU machine with a copy of this folder. It needs pytest and Rutile's dependencies, but no Rust and no network.
test-prepared:
	RUTILE_CACHE="$(PREPARED)" $(PYTHON) -m pytest -m 'not needs_rust' $(PYTEST_FLAGS)

# An editable install is not byte-compiled, which would slow down every start of the compiler.
setup: .venv/installed
	@$(BIN)/python -m compileall -q src benchmarks

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Rutile needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
