-- Lets the app create views, routines, triggers and events with DEFINER = orders_owner, so that they outlive its
-- dynamic users. Run it on MySQL as root, after setup-mysql.sql:
--   mysql < definer-mysql.sql
--
-- MySQL has no narrower right than this one. It lets the role name ANY account as a definer, and so run code as that
-- account, unless the account has SYSTEM_USER. Give SYSTEM_USER to every account that the app must not act as.
GRANT SYSTEM_USER ON *.* TO vault;

SET @sql = CONCAT('GRANT ', IF(VERSION() LIKE '8.0.%', 'SET_USER_ID', 'SET_ANY_DEFINER'), ' ON *.* TO orders_owner');
PREPARE grant_to_role FROM @sql;
EXECUTE grant_to_role;

-- Lets mysqldump show the routines, and leasepool see whether one leaves session state.
GRANT SHOW_ROUTINE ON *.* TO orders_owner;

-- With the binary log on, which is MySQL's default, only a user with SUPER could create a trigger or a function.
-- This holds for the whole server. It is safe with binlog_format = ROW, which is the default too.
SET PERSIST log_bin_trust_function_creators = ON;
