# Builds run as you. Only tests and the lab run as root, through cargo's runner.

# Tests at a time. Most own a lab, and spend more time waiting than computing.
JOBS ?= $(shell n=$$(nproc); echo $$((n > 4 ? 16 : 4 * n)))

AS_ROOT := --config 'target."cfg(unix)".runner = ["$(CURDIR)/scripts/as-root"]'
LAB := $(AS_ROOT) --quiet --locked --bin evpulse-lab
# Whatever starts with a shell's shebang, or names its shell for shellcheck.
SCRIPTS = $(shell grep -rlE --exclude='*.rs' --exclude='*.md' '^.(!.*[/ ]| shellcheck shell=)(ba)?sh$$' \
	.ci $(filter-out target fuzz,$(wildcard *)))
# The folder with ruff, mypy and pytest, which the first use installs.
PYTHON_TOOLS = $$(scripts/openstack)/bin

.PHONY: help deps demo test matrix lint fuzz bench bench-docs soak deb test-install
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

deps: ## Install the packages that are missing (Debian, Ubuntu)
	@scripts/install-deps

demo: deps ## Show evpulse at work on a four-host EVPN fabric
	cargo build --locked --workspace --bins
	@cargo run $(LAB) -- demo

test: deps ## Run all tests; ARGS=word runs those with the word in their name
	cargo build --locked --workspace --bins --tests
ifneq ($(shell cargo nextest --version 2>/dev/null),)
	cargo nextest run $(AS_ROOT) --locked --workspace --no-tests warn --test-threads $(JOBS) -- $(ARGS)
	cargo test --quiet --locked --workspace --doc -- $(ARGS)
else
	@echo "cargo-nextest is not installed, so the test binaries run one after another, which is slower."
	cargo test $(AS_ROOT) --locked --workspace --no-fail-fast -- --test-threads $(JOBS) $(ARGS)
endif
ifeq ($(ARGS),)
	$(PYTHON_TOOLS)/python -B -m pytest --quiet -p no:cacheprovider octavia
endif

matrix: deps ## Test upgrades, FRR 10, OVN, OpenStack, Linux 6.1, NIC drivers, the benchmark and the soak; ARGS=part runs one
	scripts/matrix $(ARGS)

lint: deps ## Run rustfmt, clippy, shellcheck, ruff and mypy, and clang with -Wall -Werror
	cargo fmt --all --check
	rustfmt --edition 2024 --check fuzz/main.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck -x $(SCRIPTS)
	$(PYTHON_TOOLS)/ruff format --check
	$(PYTHON_TOOLS)/ruff check
	$(PYTHON_TOOLS)/mypy --config-file octavia/pyproject.toml

fuzz: deps ## Fuzz each parser for ten minutes, with cargo-fuzz; ARGS=config fuzzes one
	scripts/fuzz $(ARGS)

bench: deps ## Measure a release build beside HAProxy; ARGS=--help lists the options
	cargo build --locked --workspace --bins --release
	@cargo run $(LAB) --release -- bench $(ARGS)

bench-docs: ## Write the benchmark's results into docs/performance.md, its chart and the README
	@cargo run --quiet --locked --release --bin evpulse-lab -- bench-docs $(ARGS)

soak: deps ## Test a release build for 30 minutes under faults; ARGS=--help lists the options
	cargo build --locked --workspace --bins --release
	@cargo run $(LAB) --release -- soak $(ARGS)

deb: deps ## Build a Debian package in target/debian
	cargo build --locked --release --bin evpulse
	@scripts/build-deb $(or $(CARGO_TARGET_DIR),target)/release/evpulse target/debian

test-install: deps ## Test `cargo install` of the last commit, and the package under systemd
	scripts/test-install $(ARGS)
