{{- if not .Values.nats.urls }}
{{- $nats := .Values.nats }}
{{- $plainText := include "sandfleet.natsAllowsPlainText" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: sandfleet-nats
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "nats" | nindent 4 }}
data:
  nats.conf: |
    port: 4222
    http_port: 8222
    max_payload: 8MB
    # The streams hold claims' variables and tokens.
    jetstream { store_dir: /data, cipher: aes, key: $STORE_KEY }
    tls { cert_file: /etc/nats/tls.crt, key_file: /etc/nats/tls.key, timeout: 10 }
    {{- if $plainText }}
    allow_non_tls: true
    {{- end }}
    {{- .Files.Get "generated/accounts.conf" | nindent 4 }}
  start.sh: |
    # New tenants, rights and certificates are taken up without a restart. After the exec, $$ is the server.
    # It reloads twice, because NATS serves a new account's requests only from the second time on.
    seen=$(cat /etc/nats/*)
    while sleep 2; do
      now=$(cat /etc/nats/*)
      if [ "$now" != "$seen" ]; then seen=$now; kill -HUP $$; sleep 1; kill -HUP $$; fi
    done &
    exec nats-server --config /etc/nats/nats.conf
---
apiVersion: v1
kind: Service
metadata:
  name: sandfleet-nats
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "nats" | nindent 4 }}
  annotations: {sandfleet.io/ca-secret: {{ include "sandfleet.natsCaSecret" . | quote }}}
spec:
  selector: {{- include "sandfleet.labels" "nats" | nindent 4 }}
  ports:
    - {name: nats, port: 4222, targetPort: nats}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sandfleet-nats
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "nats" | nindent 4 }}
spec:
  serviceName: sandfleet-nats
  selector:
    matchLabels: {{- include "sandfleet.labels" "nats" | nindent 6 }}
  {{- include "sandfleet.dataClaim" $nats.storage | nindent 2 }}
  template:
    metadata:
      labels: {{- include "sandfleet.labels" "nats" | nindent 8 }}
      annotations:
        # A release whose services need other subjects must not wait for a kubelet to refresh the file.
        sandfleet.io/accounts: {{ .Files.Get "generated/accounts.conf" | sha256sum }}
        # A reload would leave the connections that it has.
        sandfleet.io/allows-plain-text: {{ empty $plainText | not | quote }}
    spec:
      automountServiceAccountToken: false
      {{- include "sandfleet.podBasics" (list . 65532) | nindent 6 }}
      {{- include "sandfleet.placement" .Values.defaults | indent 6 }}
      containers:
        - name: nats
          image: {{ quote $nats.image }}
          command: [sh, /etc/nats/start.sh]
          {{- include "sandfleet.containerBasics" . | nindent 10 }}
          env:
            - {name: STORE_KEY, valueFrom: {secretKeyRef: {name: sandfleet-nats-store, key: key}}}
            {{- range $user, $variable := (.Files.Get "generated/declared.yaml" | fromYaml).natsUsers }}
            - {name: {{ $variable }}, valueFrom: {secretKeyRef: {name: sandfleet-nats-users, key: {{ $user }}}}}
            {{- end }}
          resources: {{ toJson $nats.resources }}
          ports:
            - {name: nats, containerPort: 4222}
            - {name: monitor, containerPort: 8222}
          startupProbe: {httpGet: {port: monitor, path: /healthz}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 600}
          readinessProbe: {httpGet: {port: monitor, path: /healthz}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {port: monitor, path: "/healthz?js-enabled-only=true"}, timeoutSeconds: 5, failureThreshold: 6}
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: sandfleet-nats}
              - secret: {name: sandfleet-nats-tenants, items: [{key: tenants.conf, path: tenants.conf}]}
              {{- with $nats.tls.serverSecret | default "sandfleet-nats-tls" }}
              - secret: {name: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]}
              {{- end }}
        {{- if not $nats.storage.persistent }}
        - {name: data, emptyDir: {}}
        {{- end }}
---
# Its monitoring port names every connection and subject, and asks for no password.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandfleet-nats
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "nats" | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "sandfleet.labels" "nats" | nindent 6 }}
  ingress:
    - ports: [{port: 4222}]
{{- end }}
