# The least that leasepool needs beyond Vault's `default` policy, which lets a token
# renew itself, and renew and look up leases.
# Here the database engine is mounted at `database`, and the role is `orders`.

path "database/creds/orders" {
  capabilities = ["read"]
}

# Only this role's leases, so that one service cannot revoke another's.
path "sys/leases/revoke/database/creds/orders/*" {
  capabilities = ["update"]
  # A lease_id in the body would win over the one in the path.
  allowed_parameters = { "sync" = [] }
}
