{{- $services := include "sandfleet.services" . | fromJson }}
{{- if and (not .Values.postgresql.urlSecret) (or (hasKey $services "cluster-synchro") (hasKey $services "search")) }}
{{- $postgresql := .Values.postgresql }}
apiVersion: v1
kind: Service
metadata:
  name: sandfleet-postgresql
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "postgresql" | nindent 4 }}
spec:
  selector: {{- include "sandfleet.labels" "postgresql" | nindent 4 }}
  ports:
    - {name: postgresql, port: 5432, targetPort: postgresql}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sandfleet-postgresql
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "postgresql" | nindent 4 }}
spec:
  serviceName: sandfleet-postgresql
  selector:
    matchLabels: {{- include "sandfleet.labels" "postgresql" | nindent 6 }}
  {{- include "sandfleet.dataClaim" $postgresql.storage | nindent 2 }}
  template:
    metadata:
      labels: {{- include "sandfleet.labels" "postgresql" | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- /* The official image's user `postgres`. */}}
      {{- include "sandfleet.podBasics" (list . 999) | nindent 6 }}
      {{- include "sandfleet.placement" .Values.defaults | indent 6 }}
      containers:
        - name: postgresql
          image: {{ quote $postgresql.image }}
          {{- include "sandfleet.containerBasics" . | nindent 10 }}
          env:
            - {name: POSTGRES_USER, value: sandfleet}
            - {name: POSTGRES_DB, value: inventory}
            - {name: POSTGRES_PASSWORD, valueFrom: {secretKeyRef: {name: sandfleet-postgresql, key: password}}}
            - {name: PGDATA, value: /data/inventory}
          resources: {{ toJson $postgresql.resources }}
          ports:
            - {name: postgresql, containerPort: 5432}
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, sandfleet, --dbname, inventory]}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: sockets, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: sockets, emptyDir: {sizeLimit: 1Mi}}
        - {name: tmp, emptyDir: {sizeLimit: 64Mi}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 256Mi}}
        {{- if not $postgresql.storage.persistent }}
        - {name: data, emptyDir: {}}
        {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandfleet-postgresql
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandfleet.labels" "postgresql" | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "sandfleet.labels" "postgresql" | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [cluster-synchro, search]}]
{{- end }}
