{{- define "sandfleet.monitoringMetadata" -}}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "sandfleet.labels" "monitoring" | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sandfleet
  {{- include "sandfleet.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sandfleet}
  jobLabel: sandfleet.io/workload
  podMetricsEndpoints:
    # A pool's namespace is a label of ours, which the pod's must not replace.
    - {port: health, honorLabels: true}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: sandfleet
  {{- include "sandfleet.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sandfleet-dashboard
  {{- include "sandfleet.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  sandfleet.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
