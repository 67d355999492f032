# Quotas and a LimitRange for a namespace that holds both online and batch pods.

# Batch pods book no ordinary CPU or memory, and are not charged here.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: online
spec:
  scopes: [NotBestEffort]
  hard:
    requests.cpu: "4"
    requests.memory: 8Gi
    limits.memory: 16Gi
---
# Colo keeps the limits on batch resources: a pod over them waits. Batch CPU is in millicores.
# With the defaults below, only batch pods are BestEffort.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: batch
spec:
  scopes: [BestEffort]
  hard:
    pods: "20"
    requests.kubernetes.io/batch-cpu: "4000"
    requests.kubernetes.io/batch-memory: 16Gi
---
# The defaults reach batch pods too, as batch resources. Leave out `min` and
# `maxLimitRequestRatio`: either refuses every batch pod.
apiVersion: v1
kind: LimitRange
metadata:
  name: defaults
spec:
  limits:
    - type: Container
      defaultRequest: {cpu: 100m, memory: 128Mi}
      default: {cpu: "1", memory: 512Mi}
      max: {cpu: "4", memory: 8Gi}
