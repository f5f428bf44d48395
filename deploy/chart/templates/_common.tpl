{{/* The two labels that select a component's pods. It takes the component's name. */}}
{{- define "sandfleet.labels" -}}
app.kubernetes.io/name: sandfleet
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* It takes the root, a repository and a tag. */}}
{{- define "sandfleet.image" -}}
{{- $root := index . 0 }}
{{- $tag := index . 2 | default $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- list $root.Values.image.registry (index . 1) | compact | join "/" }}:{{ $tag }}
{{- end }}

{{/* Each enabled service's values over the defaults, with what it declares. */}}
{{- define "sandfleet.services" -}}
{{- $enabled := dict }}
{{- range $name, $declared := (.Files.Get "generated/declared.yaml" | fromYaml).services }}
  {{- $own := deepCopy (get $.Values.services $name | default dict) }}
  {{- $service := mergeOverwrite (deepCopy $.Values.defaults) $own }}
  {{- if eq $name "snapshot-keeper" }}
    {{- $_ := set $service "enabled" (and $service.enabled (include "sandfleet.hasSnapshotStore" $)) }}
    {{- /* One volume serves one replica, whatever the other services have. */}}
    {{- if not (or (hasKey $own "replicas") (include "sandfleet.snapshots" $ | fromJson).url) }}
      {{- $_ := set $service "replicas" (min $service.replicas 1) }}
    {{- end }}
  {{- end }}
  {{- if eq $name "kubelet-api" }}
    {{- $reflector := get $.Values.services "reflector" | default dict }}
    {{- $_ := set $service "enabled" (and $service.enabled (dig "enabled" $.Values.defaults.enabled $reflector)) }}
  {{- end }}
  {{- if $service.enabled }}
    {{- $_ := set $enabled $name (set $service "declared" $declared) }}
  {{- end }}
{{- end }}
{{- if not (or (hasKey $enabled "reflector") (hasKey $enabled "sharder")) }}
  {{- $_ := unset $enabled "webhook" }}
{{- end }}
{{- toJson $enabled }}
{{- end }}

{{/* The restricted Pod Security level. It takes the root and a user id. */}}
{{- define "sandfleet.podBasics" -}}
{{- $root := index . 0 }}{{ $user := index . 1 }}
{{- /* OpenShift gives each namespace a range of ids, and refuses a pod that asks for another. */}}
{{- $assigned := or $root.Values.assignedUserIds ($root.Capabilities.APIVersions.Has "security.openshift.io/v1") -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- if not $assigned }}
  runAsUser: {{ $user }}
  runAsGroup: {{ $user }}
  fsGroup: {{ $user }}
  {{- end }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ if kindIs "map" . }}{{ quote .name }}{{ else }}{{ quote . }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "sandfleet.containerBasics" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Where the bundled servers and the hooks may run: as the services do by default. */}}
{{- define "sandfleet.placement" -}}
{{- range $field, $value := pick . "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* It takes a `storage` value. */}}
{{- define "sandfleet.dataClaim" -}}
{{- if .persistent -}}
volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: {{ .size | quote }}}}
      {{- with .className }}
      storageClassName: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
