-- Run once as a superuser, on PostgreSQL 16 or later:
--   psql -v vault_password=... -f setup.sql

-- Owns every object. Dynamic users act as this role, and own nothing themselves.
CREATE ROLE orders_owner NOLOGIN;
CREATE DATABASE orders OWNER orders_owner;

-- Vault logs in as this. It needs the rights of the users it creates, to end their sessions and drop them.
CREATE ROLE vault LOGIN CREATEROLE PASSWORD :'vault_password';
ALTER ROLE vault SET createrole_self_grant = 'inherit, set';
GRANT orders_owner TO vault WITH ADMIN OPTION;
