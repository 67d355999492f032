# A Job that runs on what online services leave idle.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: borrower
value: -1
description: Gives up its pod slot and ephemeral storage to any online pod.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: checksums
spec:
  completions: 8
  parallelism: 2
  # A pod that is killed on its node, when memory cannot wait for an eviction, counts against this.
  backoffLimit: 50
  # Without this, so does each eviction.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    metadata:
      # On the pods, not on the Job.
      labels:
        colo.dev/class: batch
        colo.dev/level: "3"
    spec:
      priorityClassName: borrower
      restartPolicy: Never
      containers:
        - name: work
          image: busybox:1.37
          command: [sh, -c, "head -c 10000000000 /dev/zero | sha256sum"]
          # Admission turns these into batch resources.
          resources:
            requests: {cpu: 500m, memory: 64Mi}
            limits: {cpu: "2", memory: 128Mi}
