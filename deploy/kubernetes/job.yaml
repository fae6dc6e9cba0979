# A native sidecar does not keep a Job running: it is stopped when `migrate` exits.
apiVersion: batch/v1
kind: Job
metadata:
  name: orders-migrate
  labels:
    leasepool: sidecar
spec:
  backoffLimit: 2
  # Without this, the Job would wait for ever on a sidecar that cannot start.
  activeDeadlineSeconds: 3600
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: orders
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: migrate
          image: orders
          args: [migrate]
          env:
            - name: DATABASE_URL
              value: postgres://app@127.0.0.1:6432/orders
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
