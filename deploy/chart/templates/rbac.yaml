{{- /* A role, and its bindings in `namespaces`, where "" stands for the whole cluster. */}}
{{- define "sandfleet.grant" }}
{{- if .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  name: {{ .name }}
  {{- if eq .kind "Role" }}
  namespace: {{ .home }}
  {{- end }}
  labels: {{- include "sandfleet.labels" .account | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
rules: {{- toYaml .rules | nindent 2 }}
{{- range $namespace := .namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ empty $namespace | ternary "ClusterRoleBinding" "RoleBinding" }}
metadata:
  name: {{ $.name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "sandfleet.labels" $.account | nindent 4 }}
  {{- with $.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $.kind }}, name: {{ $.name }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ $.home }}, name: sandfleet-{{ $.account }}}
{{- end }}
{{- end }}
{{- end }}

{{- $home := .Release.Namespace }}
{{- $services := include "sandfleet.services" . | fromJson }}
{{- $watched := empty .Values.watchedNamespaces | ternary (list "") (append .Values.watchedNamespaces $home | uniq) }}
{{- range $name, $service := $services }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandfleet-{{ $name }}
  namespace: {{ $home }}
  labels: {{- include "sandfleet.labels" $name | nindent 4 }}
  {{- with and (eq $name "snapshot-keeper") (include "sandfleet.snapshots" $ | fromJson).serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
{{- $cluster := concat $service.declared.rules.cluster $service.extraRules }}
{{- $namespaced := $service.declared.rules.namespaced }}
{{- $secretRules := $service.declared.secretRules }}
{{- if eq $name "watcher" }}
  {{- if not (hasKey $services "reflector") }}{{ $secretRules = list }}{{ end }}
  {{- /* It may read only what the services that are deployed need. */}}
  {{- range $services }}
    {{- $cluster = concat $cluster .declared.watcherRules.cluster | uniq }}
    {{- $namespaced = concat $namespaced .declared.watcherRules.namespaced | uniq }}
  {{- end }}
{{- end }}
{{- $common := dict "account" $name "home" $home "kind" "ClusterRole" }}
{{- include "sandfleet.grant" (merge (dict "name" (printf "sandfleet-%s" $name) "rules" $cluster "namespaces" (list "")) $common) }}
{{- include "sandfleet.grant" (merge (dict "name" (printf "sandfleet-%s-namespaced" $name) "rules" $namespaced "namespaces" $watched) $common) }}
{{- include "sandfleet.grant" (merge (dict "name" (printf "sandfleet-%s" $name) "rules" $service.declared.systemRules "namespaces" (list $home) "kind" "Role") $common) }}
{{- /* The service binds this one where it needs it, and secret-policy.yaml says where it may not. */}}
{{- include "sandfleet.grant" (merge (dict "name" (printf "sandfleet-%s-secrets" $name) "rules" $secretRules "namespaces" list) $common) }}
{{- range $service.declared.systemRoles }}
---
# A service makes this Role, and lists in it the Secrets that members or volumes name.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ . }}-{{ $name }}
  namespace: {{ $home }}
  labels: {{- include "sandfleet.labels" $name | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ . }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ $home }}, name: sandfleet-{{ $name }}}
{{- end }}
{{- end }}
