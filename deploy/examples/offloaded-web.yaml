# Runs in a member cluster, once its namespace is offloaded: sandfleet offload NAMESPACE --pods Remote
apiVersion: v1
kind: ConfigMap
metadata:
  name: page
data:
  index.html: Hello from a member
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: web
          image: python:3.12-slim
          command: [python3, -m, http.server, --bind, $(POD_IP), "8000"]
          workingDir: /srv/page
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          readinessProbe:
            tcpSocket: {port: 8000}
            periodSeconds: 1
          volumeMounts:
            - {name: page, mountPath: /srv/page}
      volumes:
        - name: page
          configMap: {name: page}
