apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "leasepool.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "leasepool.labels" . | nindent 4 }}
data:
  leasepool.toml: |
    {{- include "leasepool.config" . | trim | nindent 4 }}
