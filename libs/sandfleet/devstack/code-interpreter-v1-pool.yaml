# The default template of e2b-code-interpreter. For the local stack, whose node ignores the image.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxSet
metadata:
  name: code-interpreter-v1
  namespace: default
spec:
  replicas: 1
  agent: {}
  claimDefaults: {createOnNoStock: true}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {resources: {requests: {storage: 1Gi}}}
  template:
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: sandfleet
          command:
            - bash
            - -c
            - |
              # Without bubblewrap, the volume is to be had only below the pod's own home.
              HOME=$HOME/home/user
              if [ /home/user -ef "$HOME" ]; then HOME=/home/user; fi
              exec python3 -m sandfleet.agent --user "$(id -un)" --warm-kernel true
          resources:
            limits: {cpu: "2", memory: 1Gi}
            requests: {cpu: 10m, memory: 64Mi}
          volumeMounts: [{name: home, mountPath: /home/user}]
          readinessProbe:
            httpGet: {port: 49983, path: /health}
            periodSeconds: 10
