-- Run once on MySQL 8.0 or later, as root:
--   mysql --init-command="SET @vault_password = '...'" < setup-mysql.sql

-- If no password is given, this fails with a syntax error near 'NULL', before anything is created.
SET @sql = CONCAT('CREATE USER vault IDENTIFIED BY ', QUOTE(@vault_password));
PREPARE create_vault FROM @sql;

CREATE DATABASE orders;

-- Has every right on the database. Dynamic users act as this role, and have no rights of their own.
CREATE ROLE orders_owner;
GRANT ALL ON orders.* TO orders_owner;

-- Vault logs in as this. It creates and drops users, and gives them the role.
EXECUTE create_vault;
GRANT CREATE USER ON *.* TO vault;
GRANT orders_owner TO vault WITH ADMIN OPTION;

-- Without this, MySQL refuses to drop a user who has created a view, and the revocation of its lease fails.
SET @sql = CONCAT('GRANT ', IF(VERSION() LIKE '8.0.%', 'SET_USER_ID', 'ALLOW_NONEXISTENT_DEFINER'), ' ON *.* TO vault');
PREPARE grant_to_vault FROM @sql;
EXECUTE grant_to_vault;

-- A view, routine, trigger or event stops working when the user who created it is dropped. If the app creates any,
-- run definer-mysql.sql too, and create each with DEFINER = orders_owner.
