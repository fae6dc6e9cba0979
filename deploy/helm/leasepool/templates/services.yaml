apiVersion: v1
kind: Service
metadata:
  name: {{ include "leasepool.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "leasepool.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "leasepool.selector" . | nindent 4 }}
  ports:
    - { name: postgres, port: {{ .Values.service.port }}, targetPort: postgres }
---
# Lists draining and unready replicas too: they still take cancel requests and scrapes.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "leasepool.name" . }}-peers
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "leasepool.labels" . | nindent 4 }}
    app.kubernetes.io/component: peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "leasepool.selector" . | nindent 4 }}
  ports:
    - { name: postgres, port: 6432, targetPort: postgres }
    - { name: http, port: 9432, targetPort: http }
