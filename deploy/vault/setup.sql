-- Run once on PostgreSQL 14 or later, as a superuser or as an admin with CREATEROLE and CREATEDB:
--   psql -v vault_password=... -f setup.sql

-- Otherwise psql goes on after an error, and exits with 0.
\set ON_ERROR_STOP on

BEGIN;

-- Owns every object. Dynamic users act as this role, and own nothing themselves.
CREATE ROLE orders_owner NOLOGIN;
-- An admin who is no superuser must be a member of a role to give it a database.
GRANT orders_owner TO CURRENT_USER;

-- Vault logs in as this. It makes its users members of orders_owner, and revocation.sql hands their objects over to it.
CREATE ROLE vault LOGIN CREATEROLE PASSWORD :'vault_password';
GRANT orders_owner TO vault WITH ADMIN OPTION;

COMMIT;

-- This cannot run in a transaction.
CREATE DATABASE orders OWNER orders_owner;
