{{/* A service's environment. It takes the root, the service's name and values, a sharding name, and all enabled services. */}}
{{- define "sandfleet.env" -}}
{{- $root := .root }}{{ $values := $root.Values }}{{ $nats := $values.nats }}
{{- $namespace := $root.Release.Namespace }}
{{- $gateway := printf "http://sandfleet-gateway.%s.svc:8080" $namespace }}
{{- $public := printf "%s://%s" (empty $values.ingress.tlsSecret | ternary "http" "https") $values.ingress.domain }}

{{- $urls := list }}
{{- range $nats.urls | default (list (printf "tls://sandfleet-nats.%s.svc:4222" $namespace)) }}
  {{- $user := eq $nats.auth "password" | ternary (printf "%s:$(NATS_PASSWORD)@" $.name) "" }}
  {{- $urls = append $urls (replace "://" (printf "://%s" $user) .) }}
{{- end }}

{{- /* Each service takes those that it has. */}}
{{- $settings := dict
  "nats-url" $urls
  "health-address" ":9090"
  "instance" "$(POD_NAME)"
  "system-namespace" $namespace
  "stream-replicas" $nats.streamReplicas
  "watched-namespaces" (empty $values.watchedNamespaces | ternary "" (append $values.watchedNamespaces $namespace))
  "sharding-name" .shardingName
  "sharding-config" .service.shardingConfig
  "shard-ordinal" (empty .service.shardingConfig | ternary "" "$(POD_INDEX)")
  "gateway-url" (and $values.ingress.enabled (eq .name "claimer") | ternary $public $gateway)
  "domain" ($values.ingress.enabled | ternary $values.ingress.domain "")
  "listen" (printf ":%v" .port)
  "advertise-ip" "$(POD_IP)"
  "has-kubelet-api" (hasKey .services "kubelet-api")
  "virtual-storage-class" (dig "reflector" "settings" "virtual-storage-class" "" .services)
  "proxy-listen" ":8133"
  "connector-server" (hasKey .services "connector-server" | ternary (printf "sandfleet-connector-server.%s.svc:8133" $namespace) "")
  "agent-image" (include "sandfleet.image" (list $root $values.sandboxImage.repository $values.sandboxImage.tag))
  "proxy-image" (include "sandfleet.image" (list $root $values.image.repository .service.imageTag))
  "proxy-nats-ca-key" (include "sandfleet.natsCaSecret" $root | empty | ternary "" "ca.crt")
  "proxy-nats-credentials-key" (eq $nats.auth "credentials" | ternary "shard-proxy.creds" "")
  "database-url" (empty $values.postgresql.urlSecret | ternary (printf "postgresql://sandfleet:$(DATABASE)@sandfleet-postgresql.%s.svc/inventory" $namespace) "$(DATABASE)")
  "snapshot-store" ((include "sandfleet.snapshots" $root | fromJson).url | default "")
  "search-url" (hasKey .services "search" | ternary (printf "https://sandfleet-search.%s.svc:8443" $namespace) "")
  "search-cert-file" (hasKey .services "search" | ternary "/etc/sandfleet/search/tls.crt" "")
  "tls-cert-file" "/etc/sandfleet/search/tls.crt"
  "tls-key-file" "/etc/sandfleet/search/tls.key"
  "nats-ca-file" (include "sandfleet.natsCaSecret" $root | empty | ternary "" "/etc/sandfleet/nats-ca/ca.crt")
  "nats-cert-file" (empty $nats.tls.clientSecret | ternary "" "/etc/sandfleet/nats-client/tls.crt")
  "nats-key-file" (empty $nats.tls.clientSecret | ternary "" "/etc/sandfleet/nats-client/tls.key")
  "nats-credentials-file" (eq $nats.auth "credentials" | ternary (printf "/etc/sandfleet/nats-user/%s.creds" .name) "")
}}
{{- if and (eq .name "kubelet-api") $values.kubeletClientCaSecret }}
  {{- $_ := set $settings "client-ca-file" "/etc/sandfleet/kubelet-client-ca/ca.crt" }}
{{- end }}
{{- range $flag, $value := .service.settings }}{{ $_ := set $settings $flag $value }}{{ end }}
{{- $takes := .service.declared.settings -}}

- {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
{{- if has "advertise_ip" $takes }}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- end }}
{{- if and .service.shardingConfig (has "shard_ordinal" $takes) }}
- {name: POD_INDEX, valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}}
{{- end }}
{{- if eq $nats.auth "password" }}
- {name: NATS_PASSWORD, valueFrom: {secretKeyRef: {name: sandfleet-nats-users, key: {{ .name }}}}}
{{- end }}
{{- if has "signing_keys" $takes }}
- {name: SANDFLEET_SIGNING_KEYS, valueFrom: {secretKeyRef: {name: sandfleet-signing-keys, key: keys}}}
{{- end }}
{{- if has "database_url" $takes }}
- name: DATABASE
  valueFrom:
    {{- with $values.postgresql.urlSecret }}
    secretKeyRef: {name: {{ quote . }}, key: url}
    {{- else }}
    secretKeyRef: {name: sandfleet-postgresql, key: password}
    {{- end }}
{{- end }}
{{- range $flag, $value := $settings }}
  {{- if kindIs "slice" $value }}{{ $value = join "," $value }}{{ end }}
  {{- /* Printed plainly, a million would be 1e+06. */}}
  {{- if not (kindIs "string" $value) }}{{ $value = toJson $value }}{{ end }}
  {{- if and (has (replace "-" "_" $flag) $takes) (not (has $value (list "" "null"))) }}
- {name: SANDFLEET_{{ replace "-" "_" $flag | upper }}, value: {{ quote $value }}}
  {{- end }}
{{- end }}
{{- range .service.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The Secrets that it mounts under /etc/sandfleet, by folder. A service gets no other's credentials. */}}
{{- define "sandfleet.files" -}}
{{- $nats := .root.Values.nats }}
{{- with include "sandfleet.natsCaSecret" .root }}
nats-ca: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
{{- with $nats.tls.clientSecret }}
nats-client: {secretName: {{ quote . }}}
{{- end }}
{{- if eq $nats.auth "credentials" }}
nats-user: {secretName: {{ quote $nats.credentialsSecret }}, items: [{key: {{ .name }}.creds, path: {{ .name }}.creds}]}
{{- end }}
{{- with and (eq .name "kubelet-api") .root.Values.kubeletClientCaSecret }}
kubelet-client-ca: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
{{- if and (eq .name "console") (hasKey .services "search") }}
search: {secretName: {{ quote .root.Values.searchTlsSecret }}, items: [{key: tls.crt, path: tls.crt}]}
{{- end }}
{{- if eq .name "search" }}
search: {secretName: {{ quote .root.Values.searchTlsSecret }}}
{{- end }}
{{- end }}
