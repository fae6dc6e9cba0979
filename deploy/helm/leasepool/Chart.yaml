apiVersion: v2
name: leasepool
description: A central PostgreSQL connection pooler whose backend credentials come from Vault
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
