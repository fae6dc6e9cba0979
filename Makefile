# Each test starts servers of its own and mostly waits on them, so a few run at once even on two cores.
export RUST_TEST_THREADS ?= 4
PGJDBC_JAR ?= /usr/share/java/postgresql.jar

.PHONY: demo check test test-workers test-versions test-drivers test-monitoring test-scale soak bench bench-fleet bench-sessions lint fuzz

demo:
	cargo build --release --locked
	exec "$$(scripts/tools.sh)/python" -B scripts/demo.py "$${CARGO_TARGET_DIR:-target}/release/leasepool"

# Lints and unit tests. It starts no server, and leaves the longest simulations to `make test`.
check: lint
	cargo test --locked --lib --test layers -- --skip long_test_

test:
	scripts/tools.sh
	cargo test --locked

test-workers:
	LEASEPOOL_WORKERS=2 cargo test --locked --test e2e -- cancel:: differential:: pooling:: relay:: sessions:: soak::

# The oldest major release that is supported, and the last minor release that loses `role` at DISCARD ALL.
# TESTS picks some tests, such as TESTS=role_and_defaults::.
test-versions:
	for version in 14 16.4; do \
	    POSTGRES_BIN=$$(scripts/tools.sh scripts/postgres-$$version.txt) cargo test --locked --test e2e -- $(TESTS) || exit; \
	done

# Needs a JDK, pgjdbc and Node.js.
test-drivers:
	npm install --silent --no-save --prefix target/node pg@8
	NODE_PATH="$(CURDIR)/target/node/node_modules" PGJDBC_JAR="$(PGJDBC_JAR)" \
	    cargo test --locked --test e2e -- --ignored drivers::

# Needs chromium, prometheus and promtool on the PATH.
test-monitoring:
	cargo test --locked --test e2e -- --ignored monitoring::

# 1,000 pools, each with a backend, 5,000 users from Vault, and 5,000 listeners.
test-scale:
	ulimit -Sn 16384 && cargo test --locked --test e2e -- --ignored --nocapture vault_traffic:: listeners::

soak:
	SOAK_SECONDS=$${SOAK_SECONDS:-600} cargo test --locked --test e2e -- --nocapture soak::

# Needs pgbouncer. BENCH passes options, such as BENCH="--only '64 clients' --rounds 9".
bench:
	cargo build --release --locked --bins --examples
	PATH="$$PATH:/usr/sbin" "$$(scripts/tools.sh)/python" -B scripts/bench.py "$${CARGO_TARGET_DIR:-target}/release" $(BENCH)

bench-fleet:
	cargo build --release --locked
	"$$(scripts/tools.sh)/python" -B scripts/fleet.py "$${CARGO_TARGET_DIR:-target}/release"

bench-sessions:
	cargo build --release --locked
	"$$(scripts/tools.sh)/python" -B scripts/sessions.py "$${CARGO_TARGET_DIR:-target}/release"

lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	tools=$$(scripts/tools.sh) && \
	    "$$tools/shellcheck" .ci/run scripts/*.sh deploy/compose/*.sh && \
	    "$$tools/ruff" check --line-length 120 . && \
	    "$$tools/mypy" --strict --ignore-missing-imports scripts

# Needs cargo-fuzz. There is no unsafe code for a sanitizer to check, so stable Rust will do.
fuzz:
	for target in $$(cargo fuzz list); do \
	    cargo fuzz run --sanitizer none "$$target" -- -dict=fuzz/words.dict -max_total_time=$${FUZZ_SECONDS:-300} || exit; \
	done

-include deploy/deploy.mk
