{{- $keeper := get (include "sandfleet.services" . | fromJson) "snapshot-keeper" }}
{{- $snapshots := include "sandfleet.snapshots" . | fromJson }}
{{- $replicas := int (dig "replicas" 0 ($keeper | default dict)) }}
{{- if and (gt $replicas 1) (not $snapshots.url) }}
  {{- fail "more than one replica of snapshot-keeper needs a store that they share: give snapshots.url" }}
{{- end }}
{{- /* Without a pod, the claim might never bind. */}}
{{- if and $replicas (not $snapshots.url) (not $snapshots.storage.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sandfleet-snapshots
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "snapshot-keeper" | nindent 4 }}
  annotations:
    # It holds users' snapshots, so it outlives the release and any change of values.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ $snapshots.storage.size | quote }}}}
  {{- with $snapshots.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
