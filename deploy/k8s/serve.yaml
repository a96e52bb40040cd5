# zq serve, with its downloads and KV cache on a volume.
#
#   kubectl create secret generic zq-serve --from-literal=key=YOUR_KEY
#   kubectl apply -f serve.yaml -f monitor.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: zq-serve}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: zq-serve}
spec:
  replicas: 1
  strategy: {type: Recreate} # only one node can mount the volume
  selector: {matchLabels: {app: zq-serve}}
  template:
    metadata: {labels: {app: zq-serve}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named zq would set ZQ_PORT
      terminationGracePeriodSeconds: 45 # more than --drain-timeout
      securityContext: {runAsNonRoot: true, fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: zq
          image: zq
          args: [serve, HuggingFaceTB/SmolLM2-1.7B-Instruct, --isq, Q4_K_M, --kv-memory, 2GiB, --kv-disk-dir, /data/kv, --kv-disk-space-mb, "8192"]
          env:
            - {name: ZQ_API_KEY, valueFrom: {secretKeyRef: {name: zq-serve, key: key}}}
            - {name: TMPDIR, value: /data}
          ports: [{name: http, containerPort: 3690}]
          startupProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 5, failureThreshold: 360} # the first start downloads
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 20, timeoutSeconds: 5}
          resources: {requests: {cpu: "4", memory: 5Gi}, limits: {cpu: "4", memory: 5Gi}} # the CPU limit sets the threads
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: zq-serve}}]
---
apiVersion: v1
kind: Service
metadata: {name: zq-serve, labels: {app: zq-serve}}
spec:
  selector: {app: zq-serve}
  ports: [{name: http, port: 3690, targetPort: http}]
