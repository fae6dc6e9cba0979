# An app that logs in to a central leasepool with its service account's token. It is not part of the kustomization.
apiVersion: v1
kind: Pod
metadata:
  name: report
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 999
    seccompProfile: { type: RuntimeDefault }
  containers:
    - name: report
      image: postgres:18
      command: [sh, -c, 'PGPASSWORD=$(cat /var/run/leasepool/token) psql -Atc "SELECT current_user"']
      env:
        - { name: PGHOST, value: leasepool.platform.svc }
        - { name: PGPORT, value: "6432" }
        - { name: PGUSER, value: pod }
        - { name: PGDATABASE, value: team_shop }
        # Whoever gets the token can log in with it, so the server must be verified.
        - { name: PGSSLMODE, value: verify-full }
        - { name: PGSSLROOTCERT, value: /var/run/leasepool/ca.crt }
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: leasepool, mountPath: /var/run/leasepool, readOnly: true }
  volumes:
    - name: leasepool
      projected:
        sources:
          - serviceAccountToken: { path: token, audience: leasepool, expirationSeconds: 600 }
          - configMap: { name: leasepool-server-ca }
