-- Ending the sessions of a user and taking its objects need its rights, which creating it does not give.
GRANT "{{name}}" TO CURRENT_USER;
SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity WHERE usename = '{{name}}';
REASSIGN OWNED BY "{{name}}" TO orders_owner;
DROP OWNED BY "{{name}}";
DROP ROLE "{{name}}";
