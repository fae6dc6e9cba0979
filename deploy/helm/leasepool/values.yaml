image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 3
# Relay threads in each replica: a number, or auto.
workers: 1
logLevel: info

# leasepool's config, as YAML; see example-values.yaml. The chart sets http.address, and in `listen`
# address, peers, tls, drain_delay and drain_timeout. Keep secrets out: this becomes a ConfigMap.
config:
  pools: {}
  users: {}

# A Secret with a key for each user, holding a password or a SCRAM verifier. It serves every user
# who has no password_file, password_env, password_vault, jwt or certificate.
usersSecret: ""

tls:
  enabled: true
  # A kubernetes.io/tls Secret.
  secretName: ""
  # Verify clients' certificates against the Secret's ca.crt.
  clientCA: false

# A ConfigMap of CA certificates for Vault and PostgreSQL, mounted at /etc/leasepool/ca.
caConfigMap: ""

# Mounts the cluster's CA and a token for its API server at /etc/leasepool/cluster, with which leasepool reads the
# keys that sign pods' tokens; see example-token-values.yaml.
clusterKeys: false

serviceAccount:
  create: true
  # By default, the Deployment's name.
  name: ""
  annotations: {}
  # Of the token that logs in to Vault.
  audience: vault

drain:
  # Serve on after SIGTERM, until the Service has dropped the pod.
  delaySeconds: 10
  # Then wait for open transactions.
  timeoutSeconds: 25

service:
  type: ClusterIP
  port: 6432
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  # The alerts need at most a minute.
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

resources:
  requests: { cpu: 250m, memory: 128Mi }
  limits: { memory: 1Gi }

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
