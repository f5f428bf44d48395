{{/* The Secret whose ca.crt the services trust for NATS, if there is one. */}}
{{- define "sandfleet.natsCaSecret" -}}
{{- with .Values.nats }}
{{- .tls.caSecret | default .tls.serverSecret | default (empty .urls | ternary "sandfleet-nats-tls" "") }}
{{- end }}
{{- end }}

{{/* Not empty if the bundled server also admits clients without TLS. Unless told, it goes on as it does now. */}}
{{- define "sandfleet.natsAllowsPlainText" -}}
{{- $chosen := .Values.nats.tls.allowPlainText }}
{{- if kindIs "bool" $chosen }}
  {{- $chosen | ternary "yes" "" }}
{{- else if not .Values.nats.tls.serverSecret }}
  {{- $present := dig "data" "nats.conf" "" (lookup "v1" "ConfigMap" .Release.Namespace "sandfleet-nats") }}
  {{- if and $present (or (not (contains "cert_file" $present)) (contains "allow_non_tls" $present)) }}yes{{ end }}
{{- end }}
{{- end }}
