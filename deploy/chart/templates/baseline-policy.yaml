{{- /* In a namespace that is labelled for it: Pod Security's baseline level, with an exception for the firewall. */}}
{{- range (.Files.Get "generated/declared.yaml" | fromYaml).baselinePolicy }}
{{- $_ := set .metadata "labels" (include "sandfleet.labels" "policy" | fromYaml) }}
---
{{ toJson . }}
{{- end }}
