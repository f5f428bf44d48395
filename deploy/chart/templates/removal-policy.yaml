{{- /* They keep a member's credentials until its workloads have ended, and an owner's limits. */}}
{{- range (.Files.Get "generated/declared.yaml" | fromYaml).removalPolicy }}
{{- $_ := set .metadata "labels" (include "sandfleet.labels" "policy" | fromYaml) }}
---
{{ toJson . }}
{{- end }}
