# Apply rbac.yaml first. Set the image, which infra/deploy/Dockerfile builds, and the log's address.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: resledger-bridge
  namespace: resledger
spec:
  # Two bridges must never write to one log at once.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: resledger-bridge
  template:
    metadata:
      labels:
        app.kubernetes.io/name: resledger-bridge
    spec:
      serviceAccountName: resledger-bridge
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: bridge
          # A name that no public registry can answer to.
          image: registry.invalid/resledger:0.1.0
          args: [bridge, kubernetes, --in-cluster]
          env:
            - name: RESLEDGER_TO
              value: kafka://kafka.resledger.svc:9092/cluster
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: {}
