apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "leasepool.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "leasepool.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      {{- include "leasepool.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "leasepool.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "leasepool.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "leasepool.account" . }}
      automountServiceAccountToken: false
      # A Service named leasepool would otherwise add LEASEPOOL_* variables.
      enableServiceLinks: false
      # After the drain, closing backends and revoking leases take at most 15 s.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 20 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "leasepool.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: leasepool
          {{- $repository := required "image.repository must name the image that you built" .Values.image.repository }}
          image: "{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            - { name: LEASEPOOL_CONFIG, value: /etc/leasepool/config/leasepool.toml }
            - { name: LEASEPOOL_WORKERS, value: {{ quote .Values.workers }} }
            - { name: LEASEPOOL_LOG, value: {{ quote .Values.logLevel }} }
            - { name: LEASEPOOL_LOG_FORMAT, value: json }
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: postgres, containerPort: 6432 }
            - { name: http, containerPort: 9432 }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/leasepool/config, readOnly: true }
            - { name: token, mountPath: /etc/leasepool/vault, readOnly: true }
            {{- if .Values.clusterKeys }}
            - { name: cluster, mountPath: /etc/leasepool/cluster, readOnly: true }
            {{- end }}
            {{- if .Values.usersSecret }}
            - { name: users, mountPath: /etc/leasepool/users, readOnly: true }
            {{- end }}
            {{- if .Values.tls.enabled }}
            - { name: tls, mountPath: /etc/leasepool/tls, readOnly: true }
            {{- end }}
            {{- if .Values.caConfigMap }}
            - { name: ca, mountPath: /etc/leasepool/ca, readOnly: true }
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: { name: {{ include "leasepool.name" . }} }
        - name: token
          projected:
            sources:
              - serviceAccountToken:
                  path: token
                  audience: {{ quote .Values.serviceAccount.audience }}
                  expirationSeconds: 600
        {{- if .Values.clusterKeys }}
        - name: cluster
          projected:
            sources:
              - serviceAccountToken: { path: token, expirationSeconds: 600 }
              - configMap: { name: kube-root-ca.crt }
        {{- end }}
        {{- with .Values.usersSecret }}
        - name: users
          secret: { secretName: {{ quote . }}, defaultMode: 0440 }
        {{- end }}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ required "tls.secretName must name a TLS Secret" .Values.tls.secretName | quote }}
            defaultMode: 0440
        {{- end }}
        {{- with .Values.caConfigMap }}
        - name: ca
          configMap: { name: {{ quote . }} }
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
