{{- with .Values.ingress }}
{{- if .enabled }}
{{- $hosts := dict .domain "gateway" (printf "*.%s" .domain) "gateway" }}
{{- if hasKey (include "sandfleet.services" $ | fromJson) "e2b-api" }}
  {{- $_ := set $hosts (printf "api.%s" .domain) "e2b-api" }}
{{- end }}
{{- /* By default ingress-nginx refuses a body over 1 MiB, spools the others, and waits for 60 s. */}}
{{- $streaming := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" "0"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-send-timeout" "3600"
}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: sandfleet
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "sandfleet.labels" "gateway" | nindent 4 }}
  annotations: {{ merge (dict) .annotations $streaming | toJson }}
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
