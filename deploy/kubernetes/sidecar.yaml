# Laid over each workload that is labelled leasepool=sidecar, whatever its kind and name.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: leasepool
          image: leasepool
          args: [run]
          # A native sidecar: it starts before the app, and stops after it.
          restartPolicy: Always
          env:
            - name: LEASEPOOL_LISTEN
              value: 127.0.0.1:6432
            - name: LEASEPOOL_HTTP
              value: 0.0.0.0:9432
            - name: LEASEPOOL_LOG_FORMAT
              value: json
            - name: LEASEPOOL__VAULT__ADDRESS
              value: https://vault.example:8200
            - name: LEASEPOOL__VAULT__CA_CERT
              value: /etc/leasepool/ca/vault.crt
            - name: LEASEPOOL__VAULT__AUTH__METHOD
              value: kubernetes
            - name: LEASEPOOL__VAULT__AUTH__ROLE
              value: orders
            - name: LEASEPOOL__VAULT__AUTH__JWT_FILE
              value: /etc/leasepool/vault/token
            - name: LEASEPOOL__POOLS__ORDERS__URL
              value: postgres://db.example:5432/orders?sslmode=verify-full&sslrootcert=/etc/leasepool/ca/postgres.crt
            - name: LEASEPOOL__POOLS__ORDERS__CREDENTIALS__SOURCE
              value: vault
            - name: LEASEPOOL__POOLS__ORDERS__CREDENTIALS__PATH
              value: database/creds/orders
            - name: LEASEPOOL__POOLS__ORDERS__ROLE
              value: orders_owner
            - name: LEASEPOOL__POOLS__ORDERS__MAX_SIZE
              value: "10"
          ports:
            - { name: leasepool-http, containerPort: 9432 }
          # Holds later containers back until the port is open. /readyz would wait for Vault, which
          # may be out of reach until one of them, a service mesh's proxy, has started.
          # There is no readiness probe, since a database outage would then take every pod of the
          # app out of its Service.
          startupProbe:
            httpGet: { path: /healthz, port: 9432 }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /healthz, port: 9432 }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 50m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: leasepool-token, mountPath: /etc/leasepool/vault, readOnly: true }
            - { name: leasepool-ca, mountPath: /etc/leasepool/ca, readOnly: true }
      volumes:
        # Only the sidecar mounts it, so the app cannot log in to Vault.
        - name: leasepool-token
          projected:
            sources:
              - serviceAccountToken: { path: token, audience: vault, expirationSeconds: 600 }
        - name: leasepool-ca
          configMap: { name: leasepool-ca }
