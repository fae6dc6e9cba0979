image:
  repository: registry.example/leasepool

tls:
  secretName: leasepool-tls
usersSecret: leasepool-users
caConfigMap: leasepool-ca

config:
  vault:
    address: https://vault.example:8200
    ca_cert: /etc/leasepool/ca/vault.crt
    auth: { method: kubernetes, role: orders }
  pools:
    orders:
      url: postgres://db.example:5432/orders?sslmode=verify-full&sslrootcert=/etc/leasepool/ca/postgres.crt
      credentials: { source: vault, path: database/creds/orders }
      role: orders_owner
      # For all replicas together.
      budget: { name: orders, connections: 60 }
      # For any one of them.
      max_size: 60
  users:
    web: { pools: [orders] }
