# No pod holds a password. Apps log in to leasepool with their service account's token, and leasepool to Vault with its own.
image:
  repository: registry.example/leasepool

tls:
  secretName: leasepool-tls
caConfigMap: leasepool-ca
clusterKeys: true

config:
  audit:
    file: "-"
  vault:
    address: https://vault.example:8200
    ca_cert: /etc/leasepool/ca/vault.crt
    auth: { method: kubernetes, role: teams }
  pools:
    team_*:
      url: postgres://db.example:5432/{database}?sslmode=verify-full&sslrootcert=/etc/leasepool/ca/postgres.crt
      credentials: { source: vault, path: "database/creds/{database}" }
      role: "{database}_owner"
  users:
    pod:
      jwt:
        # This prints yours: kubectl get --raw /.well-known/openid-configuration
        issuer: https://cluster.example
        audience: leasepool
        jwks_url: https://kubernetes.default.svc/openid/v1/jwks
        ca_file: /etc/leasepool/cluster/ca.crt
        bearer_file: /etc/leasepool/cluster/token
        claims:
          sub: "system:serviceaccount:{team}:*"
      # A pod in the namespace shop may use team_shop, and databases such as team_shop_reports.
      pools: ["team_{team}", "team_{team}_*"]
