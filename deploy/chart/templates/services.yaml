{{- $ports := dict "gateway" 8080 "e2b-api" 3000 "console" 3100 "search" 8443 "webhook" 10250 "kubelet-api" 10250 "connector-server" 8132 }}
{{- $services := include "sandfleet.services" . | fromJson }}
{{- range $name, $service := $services }}
{{- $port := get $ports $name }}
{{- $declared := $service.declared }}
{{- $snapshots := eq $name "snapshot-keeper" | ternary (include "sandfleet.snapshots" $ | fromJson) dict }}
{{- $hasVolume := and $snapshots (not $snapshots.url) }}
{{- $shardingNames := eq $declared.shardedBy "cluster" | ternary $service.shardingNames list }}
{{- /* A service without a leader needs ordinals only for its shards, and otherwise rolls without a gap. */}}
{{- $hasOrdinals := and $declared.shardedBy (or $declared.elected $service.shardingConfig) }}
{{- range $shardingName := prepend $shardingNames "" }}
{{- $workload := list "sandfleet" $name $shardingName | compact | join "-" }}
{{- $context := dict "root" $ "name" $name "service" $service "shardingName" $shardingName "port" $port "services" $services }}
{{- $files := include "sandfleet.files" $context | fromYaml }}
---
apiVersion: apps/v1
kind: {{ empty $hasOrdinals | ternary "Deployment" "StatefulSet" }}
metadata:
  name: {{ $workload }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "sandfleet.labels" $name | nindent 4 }}
spec:
  replicas: {{ $service.replicas }}
  {{- if $hasOrdinals }}
  serviceName: {{ $workload }}
  podManagementPolicy: Parallel
  {{- else if $hasVolume }}
  strategy:
    # The old pod must let go of the volume first.
    type: Recreate
  {{- else }}
  strategy:
    {{- if $snapshots }}
    type: RollingUpdate
    {{- end }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- end }}
  selector:
    matchLabels: {sandfleet.io/workload: {{ $workload }}}
  template:
    metadata:
      labels:
        {{- with $service.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- include "sandfleet.labels" $name | nindent 8 }}
        sandfleet.io/workload: {{ $workload }}
      annotations: {{ merge $service.podAnnotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9090") | toJson }}
    spec:
      serviceAccountName: sandfleet-{{ $name }}
      automountServiceAccountToken: {{ has "kubeconfig" $declared.settings }}
      {{- include "sandfleet.podBasics" (list $ 65532) | nindent 6 }}
      {{- include "sandfleet.placement" $service | indent 6 }}
      {{- if has $name (list "gateway" "connector-server") }}
      # Its drain, with time for the preStop hook before and for closing after.
      terminationGracePeriodSeconds: {{ dig "drain-seconds" 3600 $service.settings | float64 | ceil | int | add 30 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {sandfleet.io/workload: {{ $workload }}}}
      containers:
        - name: {{ $name }}
          image: {{ include "sandfleet.image" (list $ $.Values.image.repository $service.imageTag) | quote }}
          args: [run, {{ $name }}]
          {{- include "sandfleet.containerBasics" $ | nindent 10 }}
          env: {{- include "sandfleet.env" $context | nindent 12 }}
          {{- with $snapshots.credentialsSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          resources: {{ toJson $service.resources }}
          ports:
            - {name: health, containerPort: 9090}
            {{- if eq $name "connector-server" }}
            - {name: proxy, containerPort: 8133}
            {{- end }}
            {{- if $port }}
            - {name: traffic, containerPort: {{ $port }}}
          lifecycle:
            # Traffic keeps coming until every proxy has heard that the pod is going.
            preStop: {sleep: {seconds: 5}}
            {{- end }}
          startupProbe: {httpGet: {port: health, path: /healthz}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 180}
          livenessProbe: {httpGet: {port: health, path: /healthz}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {port: health, path: /readyz}, periodSeconds: 2, timeoutSeconds: 5}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $hasVolume }}
            - {name: snapshots, mountPath: /var/lib/sandfleet}
            {{- end }}
            {{- range $folder, $_ := $files }}
            - {name: {{ $folder }}, mountPath: /etc/sandfleet/{{ $folder }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 64Mi}}
        {{- if $hasVolume }}
        - name: snapshots
          persistentVolumeClaim: {claimName: {{ $snapshots.storage.existingClaim | default "sandfleet-snapshots" | quote }}}
        {{- end }}
        {{- range $folder, $secret := $files }}
        - {name: {{ $folder }}, secret: {{ toJson $secret }}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $workload }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "sandfleet.labels" $name | nindent 4 }}
spec:
  maxUnavailable: {{ $service.maxUnavailable }}
  # A service that waits for another must not hold a drain up.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {sandfleet.io/workload: {{ $workload }}}
{{- end }}
{{- /* Virtual Nodes name a Pod of kubelet-api itself. */}}
{{- if and $port (ne $name "kubelet-api") }}
---
apiVersion: v1
kind: Service
metadata:
  name: sandfleet-{{ eq $name "connector-server" | ternary "connectors" $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "sandfleet.labels" $name | nindent 4 }}
  {{- with $service.serviceAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $service.serviceType }}
  selector: {{- include "sandfleet.labels" $name | nindent 4 }}
  ports:
    - {name: traffic, port: {{ $port }}, targetPort: traffic{{ with $service.nodePort }}, nodePort: {{ . }}{{ end }}}
{{- end }}
{{- end }}
