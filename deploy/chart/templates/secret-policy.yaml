{{- /* It keeps the services from this namespace's Secrets, among them those that the values name. */}}
{{- $given := concat .Values.imagePullSecrets (list
  .Values.nats.credentialsSecret .Values.nats.tls.clientSecret .Values.nats.tls.serverSecret .Values.nats.tls.caSecret
  .Values.postgresql.urlSecret .Values.searchTlsSecret .Values.ingress.tlsSecret
  (include "sandfleet.snapshots" . | fromJson).credentialsSecret) | compact }}
{{- range (.Files.Get "generated/declared.yaml" | fromYaml).secretPolicy }}
{{- $_ := set .metadata "labels" (include "sandfleet.labels" "policy" | fromYaml) }}
---
{{ toJson . | replace "RELEASE_NAMESPACE" $.Release.Namespace | replace "GIVEN_SECRETS" (join "', '" $given) }}
{{- end }}
