# For trying leasepool out. Vault is in dev mode, nothing has TLS, and the default passwords are public.
name: leasepool

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-postgres}
      VAULT_DB_PASSWORD: &vault-db-password ${VAULT_DB_PASSWORD:-vault}
      SETUP_FILES: /setup
    volumes:
      - ../vault:/setup:ro
      - ./setup-postgres.sh:/docker-entrypoint-initdb.d/setup.sh:ro
    healthcheck:
      # Over TCP, which is closed until the set-up has run.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      retries: 30

  vault:
    image: hashicorp/vault:2.0
    command: [server, -dev]
    environment:
      VAULT_DEV_ROOT_TOKEN_ID: &vault-token ${VAULT_ROOT_TOKEN:-root}
      VAULT_DEV_LISTEN_ADDRESS: 0.0.0.0:8200
      SKIP_SETCAP: "true"
    ports: ["127.0.0.1:8200:8200"]
    healthcheck:
      test: [CMD, vault, status, "-address=http://127.0.0.1:8200"]
      interval: 2s
      retries: 30

  setup:
    image: hashicorp/vault:2.0
    entrypoint: [sh, /setup-vault.sh]
    environment:
      VAULT_ADDR: http://vault:8200
      VAULT_TOKEN: *vault-token
      VAULT_DB_PASSWORD: *vault-db-password
      DB_ADDRESS: postgres:5432
      SECRET_ID: &secret-id ${APPROLE_SECRET_ID:-orders-secret-id}
      SETUP_FILES: /setup
    volumes:
      - ../vault:/setup:ro
      - ./setup-vault.sh:/setup-vault.sh:ro
    depends_on:
      postgres: { condition: service_healthy }
      vault: { condition: service_healthy }

  leasepool:
    build:
      context: ../..
      # A trial is not worth the time that a profile-guided build takes.
      args:
        PGO: "false"
    environment:
      LEASEPOOL__LISTEN__ADDRESS: 0.0.0.0:6432
      # A published port is not loopback to the container, and the status page should still open.
      LEASEPOOL__HTTP__NETWORKS: 0.0.0.0/0
      LEASEPOOL__VAULT__ADDRESS: http://vault:8200
      LEASEPOOL__VAULT__AUTH__METHOD: approle
      LEASEPOOL__VAULT__AUTH__ROLE_ID: orders
      LEASEPOOL__VAULT__AUTH__SECRET_ID: *secret-id
      LEASEPOOL__POOLS__ORDERS__URL: postgres://postgres:5432/orders
      LEASEPOOL__POOLS__ORDERS__CREDENTIALS__SOURCE: vault
      LEASEPOOL__POOLS__ORDERS__CREDENTIALS__PATH: database/creds/orders
      LEASEPOOL__POOLS__ORDERS__ROLE: orders_owner
      LEASEPOOL__USERS__APP__PASSWORD: ${APP_PASSWORD:-app}
      LEASEPOOL__USERS__APP__POOLS: orders
    ports: ["127.0.0.1:6432:6432", "127.0.0.1:9432:9432"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 45s
    depends_on:
      setup: { condition: service_completed_successfully }

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]
