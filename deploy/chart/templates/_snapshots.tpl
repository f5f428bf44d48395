{{/* The values under `snapshots`, also after --reuse-values from a release that had none. */}}
{{- define "sandfleet.snapshots" -}}
{{- mergeOverwrite (dict "storage" (dict "size" "50Gi")) (deepCopy (.Values.snapshots | default dict)) | toJson }}
{{- end }}

{{/*
Not empty if snapshots have somewhere to go. A claim that nothing can bind would make --wait hang, and
an emptyDir would lose snapshots that were reported as saved.
*/}}
{{- define "sandfleet.hasSnapshotStore" -}}
{{- $snapshots := include "sandfleet.snapshots" . | fromJson }}
{{- if or $snapshots.url $snapshots.storage.className $snapshots.storage.existingClaim -}}
yes
{{- else if lookup "v1" "PersistentVolumeClaim" .Release.Namespace "sandfleet-snapshots" -}}
yes
{{- else if lookup "v1" "Namespace" "" "kube-system" }}
  {{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
    {{- if eq (dig "metadata" "annotations" "storageclass.kubernetes.io/is-default-class" "" .) "true" }}yes{{ end }}
  {{- end }}
{{- else }}
  {{- /* There is no cluster to ask. If NATS's volume needs a default class, there must be one. */}}
  {{- with .Values.nats }}{{ if and (not .urls) .storage.persistent (not .storage.className) }}yes{{ end }}{{ end }}
{{- end }}
{{- end }}
