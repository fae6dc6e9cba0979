#!/bin/sh
# PostgreSQL's image runs this once, on an empty data folder.
psql -X -v ON_ERROR_STOP=1 -U postgres -v vault_password="$VAULT_DB_PASSWORD" -f "$SETUP_FILES/setup.sql"
