{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "leasepool.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "leasepool.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # A database outage makes every replica unready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "leasepool.selector" . | nindent 6 }}
{{- end }}
