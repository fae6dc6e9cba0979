CREATE USER '{{name}}'@'%' IDENTIFIED BY '{{password}}';
GRANT orders_owner TO '{{name}}'@'%';
