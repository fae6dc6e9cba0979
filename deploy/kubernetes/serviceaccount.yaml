# Vault's role is bound to this account. It needs no rights in Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orders
automountServiceAccountToken: false
