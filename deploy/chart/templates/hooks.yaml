{{- /*
Jobs do this, and not Helm itself: it neither upgrades CRDs nor checks whose they are, and a Secret that a
template generates changes whenever the chart is rendered without a cluster.
*/}}
{{- $home := .Release.Namespace }}
{{- $crds := (.Files.Get "generated/declared.yaml" | fromYaml).crds }}
{{- $secrets := (.Files.Get "generated/declared.yaml" | fromYaml).generatedSecrets }}
{{- $hooks := dict
  "install" (dict
    "when" "pre-install,pre-upgrade"
    "args" (list "install" "--secrets")
    "cluster" (list
      (dict "apiGroups" (list "apiextensions.k8s.io") "resources" (list "customresourcedefinitions") "resourceNames" $crds "verbs" (list "get" "create" "patch"))
      (dict "apiGroups" (list "") "resources" (list "namespaces") "resourceNames" (list $home) "verbs" (list "get")))
    "home" (list
      (dict "apiGroups" (list "agents.kruise.io") "resources" (list "sandboxes") "verbs" (list "list"))
      (dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" $secrets "verbs" (list "get" "patch"))
      (dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "create"))))
  "uninstall" (dict
    "when" "post-delete"
    "args" (list "uninstall")
    "cluster" (list
      (dict "apiGroups" (list "admissionregistration.k8s.io") "resources" (list "mutatingwebhookconfigurations") "resourceNames" (list "sandfleet") "verbs" (list "get" "delete"))
      (dict "apiGroups" (list "cluster.clusterpedia.io") "resources" (list "pediaclusters") "verbs" (list "get" "list" "patch"))
      (dict "apiGroups" (list "agents.kruise.io") "resources" (list "checkpoints") "verbs" (list "get" "list" "patch"))
      (dict "apiGroups" (list "offloading.liqo.io") "resources" (list "namespaceoffloadings") "verbs" (list "get" "list" "patch")))
    "home" (list (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list"))))
}}
{{- range $name, $hook := $hooks }}
{{- $annotations := dict "helm.sh/hook" $hook.when "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $common := dict "account" $name "home" $home "name" (printf "sandfleet-%s" $name) "annotations" $annotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandfleet-{{ $name }}
  namespace: {{ $home }}
  labels: {{- include "sandfleet.labels" $name | nindent 4 }}
  annotations: {{ toJson $annotations }}
{{- include "sandfleet.grant" (merge (dict "kind" "ClusterRole" "rules" $hook.cluster "namespaces" (list "")) $common) }}
{{- include "sandfleet.grant" (merge (dict "kind" "Role" "rules" $hook.home "namespaces" (list $home)) $common) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sandfleet-{{ $name }}
  namespace: {{ $home }}
  labels: {{- include "sandfleet.labels" $name | nindent 4 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed") $annotations | toJson }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 600
  template:
    metadata:
      labels: {{- include "sandfleet.labels" $name | nindent 8 }}
    spec:
      serviceAccountName: sandfleet-{{ $name }}
      restartPolicy: Never
      {{- include "sandfleet.podBasics" (list $ 65532) | nindent 6 }}
      {{- include "sandfleet.placement" $.Values.defaults | indent 6 }}
      containers:
        - name: {{ $name }}
          image: {{ include "sandfleet.image" (list $ $.Values.image.repository "") | quote }}
          args: {{ concat $hook.args (list "--system-namespace" $home) | toJson }}
          {{- include "sandfleet.containerBasics" $ | nindent 10 }}
          resources: {{ toJson $.Values.defaults.resources }}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {sizeLimit: 64Mi}}]
{{- end }}
