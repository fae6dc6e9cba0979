{{/* Helm's toToml writes 60 as 60.0. JSON's scalars are valid TOML. */}}
{{- define "leasepool.toml" -}}
{{- if kindIs "map" . -}}
  {{- $pairs := list -}}
  {{- range $key, $value := . -}}
    {{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "leasepool.toml" $value)) -}}
  {{- end -}}
  { {{ join ", " $pairs }} }
{{- else if kindIs "slice" . -}}
  {{- $items := list -}}
  {{- range . }}{{ $items = append $items (include "leasepool.toml" .) }}{{ end -}}
  [{{ join ", " $items }}]
{{- else -}}
  {{- toRawJson . -}}
{{- end -}}
{{- end -}}

{{- define "leasepool.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- if not $config.pools }}{{ fail "config.pools needs a pool; see example-values.yaml" }}{{ end -}}
{{- if not (or $config.users (dig "listen" "insecure_allow_anyone" false $config)) -}}
  {{- fail "config.users needs a user; see example-values.yaml" -}}
{{- end -}}

{{/* A rollout does not wait for draining pods, so each replica may run twice. Each needs two connections. */}}
{{- $least := mul 4 .Values.replicas -}}
{{- range $name, $pool := $config.pools -}}
  {{- if and $pool.budget (lt (int64 $pool.budget.connections) $least) -}}
    {{- fail (printf "config.pools.%s.budget.connections must be at least %d, four for each replica" $name $least) -}}
  {{- end -}}
{{- end -}}

{{- $trail := dig "audit" "file" "-" $config -}}
{{- if not (or (eq $trail "-") (and (hasPrefix "/" $trail) .Values.extraVolumeMounts)) -}}
  {{- fail "config.audit.file must be \"-\", or a full path in extraVolumeMounts: the pod can write nowhere else" -}}
{{- end -}}
{{- if and (contains "/etc/leasepool/cluster/" (toJson $config.users)) (not .Values.clusterKeys) -}}
  {{- fail "config.users names files in /etc/leasepool/cluster, which needs clusterKeys: true" -}}
{{- end -}}

{{- range $name, $user := $config.users -}}
  {{- if hasKey $user "password" -}}
    {{- fail (printf "config.users.%s.password would be stored in a ConfigMap; put it in usersSecret" $name) -}}
  {{- else if dig "ldap" "bind_password" "" $user -}}
    {{- fail (printf "config.users.%s.ldap.bind_password would be stored in a ConfigMap; use bind_password_file" $name) -}}
  {{- else if or $user.auth_query $user.jwt $user.ldap $user.system_user (has (lower (default "" $user.auth)) (list "cert" "peer" "trust" "reject")) -}}
  {{- else if not (or $user.password_file $user.password_env $user.password_vault $user.certificate) -}}
    {{- $_ := required (printf "usersSecret must name a Secret with the key %s" $name) $.Values.usersSecret -}}
    {{- $_ := set $user "password_file" (printf "/etc/leasepool/users/%s" $name) -}}
  {{- end -}}
{{- end -}}

{{- range $vault := append (values (default dict $config.vaults)) (default dict $config.vault) -}}
  {{- if has (dig "auth" "method" "" $vault | lower) (list "kubernetes" "jwt") -}}
    {{- $_ := merge $vault.auth (dict "jwt_file" "/etc/leasepool/vault/token") -}}
  {{- end -}}
{{- end -}}

{{- $listen := dict
    "address" "0.0.0.0:6432"
    "peers" (printf "%s-peers.%s.svc:6432" (include "leasepool.name" .) .Release.Namespace)
    "drain_delay" (printf "%ds" (int .Values.drain.delaySeconds))
    "drain_timeout" (printf "%ds" (int .Values.drain.timeoutSeconds)) -}}
{{- if .Values.tls.enabled -}}
  {{- $tls := dict "cert" "/etc/leasepool/tls/tls.crt" "key" "/etc/leasepool/tls/tls.key" "require" true -}}
  {{- if .Values.tls.clientCA }}{{ $_ := set $tls "client_ca" "/etc/leasepool/tls/ca.crt" }}{{ end -}}
  {{- $_ := set $listen "tls" $tls -}}
{{- end -}}
{{- $_ := mergeOverwrite $config (dict "listen" $listen "http" (dict "address" "0.0.0.0:9432")) -}}

{{- range $key, $value := pick $config "include" "access" }}
{{ $key }} = {{ include "leasepool.toml" $value }}
{{- end }}
{{- range $table, $keys := omit $config "include" "access" }}
[{{ $table }}]
{{- range $key, $value := $keys }}
{{ toJson $key }} = {{ include "leasepool.toml" $value }}
{{- end }}
{{- end }}
{{- end -}}
