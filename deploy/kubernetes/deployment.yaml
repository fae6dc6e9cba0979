apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
  labels:
    leasepool: sidecar
spec:
  replicas: 2
  selector:
    matchLabels: { app: orders }
  template:
    metadata:
      labels: { app: orders }
    spec:
      # The app stops first. The sidecar needs what is left to revoke its lease.
      terminationGracePeriodSeconds: 60
      serviceAccountName: orders
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: app
          image: orders
          env:
            - name: DATABASE_URL
              value: postgres://app@127.0.0.1:6432/orders
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
