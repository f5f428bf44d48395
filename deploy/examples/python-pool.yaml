# Three warm sandboxes, each serving its own files on port 8000.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxSet
metadata:
  name: python
  namespace: default
spec:
  replicas: 3
  template:
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: python:3.12-slim
          command:
            - sh
            - -c
            - >-
              cd "$HOME" && echo "Hello from $POD_NAME at $POD_IP" > index.html &&
              exec python3 -m http.server 8000 --bind "$POD_IP"
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          readinessProbe:
            tcpSocket: {port: 8000}
            periodSeconds: 1
