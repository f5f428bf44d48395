{{- /*
Helm makes this, so that no offloading slips past a service that is still starting, and so that it goes
with the release. The service adds its certificates.
*/}}
{{- $services := include "sandfleet.services" . | fromJson }}
{{- if hasKey $services "webhook" }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: sandfleet
  labels: {{- include "sandfleet.labels" "webhook" | nindent 4 }}
webhooks:
{{- range $path, $declared := (.Files.Get "generated/declared.yaml" | fromYaml).webhooks }}
  {{- if hasKey $services $declared.serves }}
    {{- $webhook := toJson $declared.webhook | replace "RELEASE_NAMESPACE" $.Release.Namespace | fromJson }}
    {{- with $.Values.watchedNamespaces }}
      {{- $watched := dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" . }}
      {{- $_ := set $webhook.namespaceSelector "matchExpressions" (append $webhook.namespaceSelector.matchExpressions $watched) }}
    {{- end }}
    {{- $service := dict "namespace" $.Release.Namespace "name" "sandfleet-webhook" "port" 10250 "path" (printf "/%s" $path) }}
  - {{ set $webhook "clientConfig" (dict "service" $service) | toJson }}
  {{- end }}
{{- end }}
{{- end }}
