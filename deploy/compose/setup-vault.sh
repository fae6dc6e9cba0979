#!/bin/sh
# Runs at each `up`, so every step can be repeated.
set -eu
cd "$SETUP_FILES"

vault secrets list | grep -q '^database/' || vault secrets enable database
vault write database/config/orders plugin_name=postgresql-database-plugin allowed_roles=orders \
  connection_url="postgres://{{username}}:{{password}}@$DB_ADDRESS/orders" \
  username=vault password="$VAULT_DB_PASSWORD"
# Short leases, so that there are rotations to watch.
vault write database/roles/orders db_name=orders default_ttl=1m max_ttl=5m \
  creation_statements=@creation.sql revocation_statements=@revocation.sql
vault policy write orders policy.hcl

vault auth list | grep -q '^approle/' || vault auth enable approle
vault write auth/approle/role/orders role_id=orders token_policies=orders token_ttl=1h
vault write auth/approle/role/orders/secret-id/lookup secret_id="$SECRET_ID" 2>/dev/null | grep -q secret_id_accessor ||
  vault write auth/approle/role/orders/custom-secret-id secret_id="$SECRET_ID" >/dev/null
