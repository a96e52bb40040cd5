# A release as four Jobs, which share one volume. All are suspended: start each when the one
# before it is complete.
#
#   kubectl apply -f release.yaml
#   for job in prepare shards types gather; do
#     kubectl patch job zq-$job -p '{"spec": {"suspend": false}}'
#     kubectl wait job/zq-$job --for=condition=complete --timeout=24h
#   done
#
# The nodes must have the same kernel level: ZQ_KERNELS and ZQ_EXPECT_KERNELS pin it.
apiVersion: v1
kind: ConfigMap
metadata: {name: zq-release}
data:
  ZQ_MODEL: HuggingFaceTB/SmolLM2-1.7B-Instruct
  ZQ_TYPES: Q8_0,Q6_K,Q5_K_M,Q4_K_M,Q3_K_M # as many as the completions of zq-types
  ZQ_SHARDS: "4" # as many as those of zq-shards
  ZQ_KERNELS: avx2
  ZQ_EXPECT_KERNELS: avx2
  ZQ_CACHE_DIR: /data/hub
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: zq-release}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: zq-prepare}
spec:
  suspend: true
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 65532}
      containers:
        - name: zq
          image: zq
          command: [sh, -c, 'zq release -o /data/release --prepare']
          envFrom: [{configMapRef: {name: zq-release}}]
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: zq-release}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: zq-shards}
spec:
  suspend: true
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 65532}
      containers:
        - name: zq
          image: zq
          command: [sh, -c, 'i=$((JOB_COMPLETION_INDEX + 1)); zq imatrix --shard "$i/$ZQ_SHARDS" -o "/data/release.zq-work/imatrix-$i-of-$ZQ_SHARDS.gguf"']
          envFrom: [{configMapRef: {name: zq-release}}]
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: zq-release}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: zq-types}
spec:
  suspend: true
  completionMode: Indexed
  completions: 5
  parallelism: 5
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 65532}
      containers:
        - name: zq
          image: zq
          command: [sh, -c, 'zq release -o /data/release --only "$(echo "$ZQ_TYPES" | cut -d, -f$((JOB_COMPLETION_INDEX + 1)))" || [ $? = 3 ]']
          envFrom: [{configMapRef: {name: zq-release}}]
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: zq-release}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: zq-gather}
spec:
  suspend: true
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 65532}
      containers:
        - name: zq
          image: zq
          command: [sh, -c, 'zq release -o /data/release']
          envFrom: [{configMapRef: {name: zq-release}}]
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: zq-release}}]
