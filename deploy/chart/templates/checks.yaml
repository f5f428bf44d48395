{{- /* Helm ignores a value that no template reads, so a typing error would otherwise do nothing. */}}
{{- $declared := (.Files.Get "generated/declared.yaml" | fromYaml).services }}
{{- $known := dict
  "" (list "global" "image" "sandboxImage" "imagePullSecrets" "assignedUserIds" "watchedNamespaces" "defaults" "services" "ingress" "nats" "postgresql" "snapshots" "searchTlsSecret" "kubeletClientCaSecret" "monitoring")
  "image" (list "registry" "repository" "tag" "pullPolicy")
  "sandboxImage" (list "repository" "tag")
  "services" (keys $declared | sortAlpha)
  "ingress" (list "enabled" "domain" "className" "annotations" "tlsSecret")
  "nats" (list "urls" "auth" "credentialsSecret" "tls" "streamReplicas" "image" "storage" "resources")
  "nats.tls" (list "caSecret" "clientSecret" "serverSecret" "allowPlainText")
  "nats.storage" (list "persistent" "size" "className")
  "postgresql" (list "urlSecret" "image" "storage" "resources")
  "postgresql.storage" (list "persistent" "size" "className")
  "snapshots" (list "url" "credentialsSecret" "serviceAccountAnnotations" "storage")
  "snapshots.storage" (list "size" "className" "existingClaim")
  "monitoring" (list "podMonitor" "alerts" "dashboard" "labels")
  "defaults" (list "enabled" "replicas" "imageTag" "settings" "env" "resources" "maxUnavailable" "extraRules" "serviceType" "serviceAnnotations" "nodePort" "shardingConfig" "shardingNames" "podAnnotations" "podLabels" "nodeSelector" "tolerations" "affinity" "priorityClassName")
}}
{{- $anyFlag := list }}
{{- range $name, $service := $declared }}
  {{- $flags := $service.settings | join " " | replace "_" "-" | splitList " " }}
  {{- $anyFlag = concat $anyFlag $flags | uniq }}
  {{- $_ := set $known (printf "services.%s" $name) $known.defaults }}
  {{- $_ := set $known (printf "services.%s.settings" $name) $flags }}
  {{- $own := get $.Values.services $name | default dict }}
  {{- if or (and $own.shardingConfig (ne $service.shardedBy "namespace")) (and $own.shardingNames (ne $service.shardedBy "cluster")) }}
    {{- fail (printf "services.%s cannot be sharded in that way: see docs/how-to/shard-a-service.md" $name) }}
  {{- end }}
{{- end }}
{{- $_ := set $known "defaults.settings" $anyFlag }}
{{- range $path, $allowed := $known }}
  {{- $given := $.Values }}
  {{- range splitList "." $path | compact }}
    {{- $given = get $given . | default dict }}
  {{- end }}
  {{- range keys $given }}
    {{- if not (has . $allowed) }}
      {{- fail (printf "%s is not a value of this chart. There are: %s" (list $path . | compact | join ".") (join ", " $allowed)) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $services := include "sandfleet.services" . | fromJson }}
{{- range $name, $service := $services }}
  {{- if and $service.nodePort (eq $service.serviceType "ClusterIP") }}
    {{- fail (printf "services.%s.nodePort needs the serviceType NodePort or LoadBalancer" $name) }}
  {{- end }}
{{- end }}
{{- if and (hasKey $services "connector-server") (not (hasKey $services "cluster-synchro")) }}
  {{- fail "services.connector-server needs services.cluster-synchro.enabled, without which there are no members" }}
{{- end }}

{{- with .Values.nats }}
  {{- if not (has .auth (list "password" "credentials" "none")) }}
    {{- fail "nats.auth must be password, credentials or none" }}
  {{- else if and (not .urls) (or (ne .auth "password") (gt (int .streamReplicas) 1) .tls.clientSecret) }}
    {{- fail "the bundled NATS is one server with passwords: nats.auth, nats.streamReplicas and nats.tls.clientSecret need nats.urls" }}
  {{- else if and (eq .auth "credentials") (not .credentialsSecret) }}
    {{- fail "nats.auth: credentials needs nats.credentialsSecret" }}
  {{- else if and (not .urls) .tls.caSecret (not .tls.serverSecret) }}
    {{- fail "nats.tls.caSecret does not sign the bundled server's own certificate: give nats.tls.serverSecret too" }}
  {{- end }}
  {{- range .urls }}
    {{- if not (regexMatch "^(nats|tls)://[^@,/ ]+$" .) }}
      {{- fail "each of nats.urls must be nats://HOST:PORT or tls://HOST:PORT, without a user" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $consoleHost := dig "console" "settings" "console-url" "" $services | lower | urlParse | dig "hostname" "" }}
{{- with and $consoleHost .Values.ingress.domain }}
  {{- if or (eq $consoleHost (lower .)) (hasSuffix (printf ".%s" (lower .)) $consoleHost) }}
    {{- fail "services.console.settings.console-url must lie outside ingress.domain, where sandboxes serve pages" }}
  {{- end }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.domain) }}
  {{- fail "ingress.enabled needs ingress.domain" }}
{{- end }}
