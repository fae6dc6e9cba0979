{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "leasepool.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "leasepool.labels" . | nindent 4 }}
    {{- with .Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $groups := (.Files.Get "files/alerts.yml" | fromYaml).groups }}
  groups:
    {{- required "files/alerts.yml must link to deploy/prometheus/alerts.yml" $groups | toYaml | nindent 4 }}
{{- end }}
