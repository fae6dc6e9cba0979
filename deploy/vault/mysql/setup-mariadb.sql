-- Run once on MariaDB 10.11 or later, as root:
--   mariadb --init-command="SET @vault_password = '...'" < setup-mariadb.sql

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

-- A view, routine, trigger or event stops working when the user who created it is dropped. So create each with
-- DEFINER = orders_owner. MariaDB allows that to whoever acts as the role, and it needs no further grant.
