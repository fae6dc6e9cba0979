SELECT pg_catalog.pg_terminate_backend(pid, 2000) FROM pg_catalog.pg_stat_activity WHERE usename = '{{name}}';
REASSIGN OWNED BY "{{name}}" TO orders_owner;
DROP OWNED BY "{{name}}";
DROP ROLE "{{name}}";
