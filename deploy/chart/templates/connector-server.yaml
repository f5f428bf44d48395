{{- if hasKey (include "sandfleet.services" . | fromJson) "connector-server" }}
# For the hub's own calls, so it is never exposed. services.yaml has the Service that connectors dial.
apiVersion: v1
kind: Service
metadata:
  name: sandfleet-connector-server
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "connector-server" | nindent 4 }}
spec:
  type: ClusterIP
  selector: {{- include "sandfleet.labels" "connector-server" | nindent 4 }}
  ports:
    - {name: proxy, port: 8133, targetPort: proxy}
---
# The proxy's callers show a credential too, but no other Pod has reason to reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandfleet-connector-server
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "connector-server" | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "sandfleet.labels" "connector-server" | nindent 6 }}
  ingress:
    - ports: [{port: 8132}, {port: 9090}]
    - ports: [{port: 8133}]
      from: [{podSelector: {matchLabels: {app.kubernetes.io/name: sandfleet}}}]
{{- end }}
