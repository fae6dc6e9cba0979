{{/* Short enough to take the suffix -peers. */}}
{{- define "leasepool.name" -}}
{{- ternary .Release.Name (printf "%s-leasepool" .Release.Name) (contains "leasepool" .Release.Name) | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "leasepool.account" -}}
{{- .Values.serviceAccount.name | default (include "leasepool.name" .) -}}
{{- end -}}

{{- define "leasepool.selector" -}}
app.kubernetes.io/name: leasepool
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "leasepool.labels" -}}
{{ include "leasepool.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end -}}
