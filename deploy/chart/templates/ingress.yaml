{{- with .Values.ingress }}
{{- if .enabled }}
{{- $hosts := dict .domain "gateway" (printf "*.%s" .domain) "gateway" }}
{{- if hasKey (include "sandfleet.services" $ | fromJson) "e2b-api" }}
  {{- $_ := set $hosts (printf "api.%s" .domain) "e2b-api" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: sandfleet
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "sandfleet.labels" "gateway" | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {secretName: {{ quote .tlsSecret }}, hosts: {{ list .domain (printf "*.%s" .domain) | toJson }}}
  {{- end }}
  rules:
    {{- range $host, $service := $hosts }}
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: sandfleet-{{ $service }}, port: {name: traffic}}}
    {{- end }}
{{- end }}
{{- end }}
