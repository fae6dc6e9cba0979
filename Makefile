# Each test starts servers of its own and mostly waits on them, so a few run at once even on two cores.
export RUST_TEST_THREADS ?= 4
export PGJDBC_JAR ?= /usr/share/java/postgresql.jar
export MARIADB_JAR ?= /usr/share/java/mariadb-java-client.jar
# The demo's database: postgres, mysql or mariadb.
DB ?= postgres
# With PGO=false, `make bench` measures the plain build, which is quicker to make.
PGO ?= true
TARGET := $(or $(CARGO_TARGET_DIR),target)

.PHONY: demo release check test test-workers test-versions test-mysql-versions test-mariadb test-drivers test-monitoring test-pgbouncer test-identity test-scale soak bench bench-fleet bench-sessions bench-pools bench-mysql-catalog lint fuzz

demo:
	cargo build --release --locked
	exec "$$(scripts/tools.sh)/python" -B scripts/$(if $(filter postgres,$(DB)),demo,demo_mysql).py \
	    "$(TARGET)/release/leasepool" "$(DB)"

# The build for production, with profile-guided optimisation. Needs sysbench.
release: $(TARGET)/pgo/leasepool

$(TARGET)/pgo/leasepool: Cargo.toml Cargo.lock scripts/release.sh $(wildcard scripts/*.py) $(shell find src -type f)
	scripts/release.sh "$(@D)"

# Lints and unit tests. It starts no server, and leaves the longest simulations to `make test`.
check: lint
	cargo test --locked --lib --test layers -- --skip long_test_

test:
	scripts/tools.sh
	scripts/tools.sh scripts/mysql-8.4.txt
	cargo test --locked

test-workers:
	LEASEPOOL_WORKERS=2 cargo test --locked --test e2e -- \
	    $(or $(TESTS),cancel:: differential:: pooling:: relay:: sessions:: soak::)

# The oldest major release that is supported, and the last minor release that loses `role` at DISCARD ALL.
# TESTS picks some tests, such as TESTS=role_and_defaults::.
test-versions:
	for version in 14 16.4; do \
	    POSTGRES_BIN=$$(scripts/tools.sh scripts/postgres-$$version.txt) cargo test --locked --test e2e -- $(TESTS) || exit; \
	done

# The oldest and the newest release of MySQL that are supported. TESTS picks some tests here too.
test-mysql-versions:
	for version in 8.0 9; do \
	    MYSQL_BIN=$$(scripts/tools.sh scripts/mysql-$$version.txt) cargo test --locked --test e2e -- $(or $(TESTS),mysql::) || exit; \
	done

# The tests of MySQL, on an installed MariaDB. TESTS=--include-ignored adds those of test-drivers.
test-mariadb:
	plugins=$$(scripts/mariadb-plugins.sh) && MARIADB_PLUGINS=$$plugins cargo test --locked --test e2e -- mysql:: $(TESTS)

# Needs a JDK, pgjdbc, MariaDB's JDBC driver, Node.js and sysbench.
export NODE_PATH = $(CURDIR)/target/node/node_modules
test-drivers:
	npm install --silent --no-save --prefix target/node pg@8 mysql2@3
	cargo test --locked --test e2e -- --ignored drivers::

# Needs chromium, prometheus and promtool on the PATH.
test-monitoring:
	cargo test --locked --test e2e -- --ignored monitoring::

# Needs Debian's pgbouncer, prometheus-pgbouncer-exporter and slapd. SLAPD_ROOT names a folder where slapd is unpacked.
test-pgbouncer:
	PATH="$$PATH:/usr/sbin" cargo test --locked --test e2e -- --ignored pgbouncer:: ldap::

# Needs haproxy and jq.
test-identity:
	PATH="$$PATH:/usr/sbin" cargo test --locked --test e2e -- --ignored proxy_protocol:: audit::

# 1,000 pools, each with a backend, 5,000 users from Vault, and 5,000 listeners.
test-scale:
	ulimit -Sn 16384 && cargo test --locked --test e2e -- --ignored --nocapture vault_traffic:: listeners:: on_demand::

# It runs on PostgreSQL and MySQL. With DB=mariadb, MariaDB takes the place of MySQL.
soak:
	$(if $(filter mariadb,$(DB)),plugins=$$(scripts/mariadb-plugins.sh) && MARIADB_PLUGINS=$$plugins) \
	    SOAK_SECONDS=$${SOAK_SECONDS:-600} cargo test --locked --test e2e -- --nocapture soak::

# Needs pgbouncer, sysbench and valgrind. BENCH passes options, such as BENCH="--only '64 clients' --rounds 9".
bench: $(if $(filter false,$(PGO)),,release)
	cargo build --release --locked --bins --examples
	mkdir -p "$(TARGET)/pgo" && ln -sfn ../release/examples "$(TARGET)/pgo/examples"
	PATH="$$PATH:/usr/sbin" "$$(scripts/tools.sh)/python" -B scripts/bench.py \
	    "$(TARGET)/$(if $(filter false,$(PGO)),release,pgo)" $(BENCH)

bench-fleet:
	cargo build --release --locked
	"$$(scripts/tools.sh)/python" -B scripts/fleet.py "$(TARGET)/release"

bench-sessions:
	cargo build --release --locked
	"$$(scripts/tools.sh)/python" -B scripts/sessions.py "$(TARGET)/release"

bench-pools:
	cargo build --release --locked
	"$$(scripts/tools.sh)/python" -B scripts/many_pools.py "$(TARGET)/release"

# DB=mariadb measures MariaDB in the place of MySQL.
bench-mysql-catalog:
	cargo build --release --locked
	"$$(scripts/tools.sh)/python" -B scripts/catalog_mysql.py "$(TARGET)/release" \
	    $(if $(filter mariadb,$(DB)),mariadb,mysql)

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
