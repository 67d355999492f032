# Four workers that start together or not at all.
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: PodGroup
metadata:
  name: train
spec:
  minMember: 4
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  # At least minMember, or the group never has enough pods.
  parallelism: 4
  # Without this, each eviction counts against the Job's backoffLimit.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    metadata:
      labels:
        scheduling.x-k8s.io/pod-group: train
        # Leave this out for a group on ordinary capacity.
        colo.dev/class: batch
    spec:
      restartPolicy: Never
      containers:
        - name: work
          image: busybox:1.37
          command: [sh, -c, "echo worker $JOB_COMPLETION_INDEX of 4; sleep 60"]
          resources:
            requests: {cpu: 500m, memory: 64Mi}
            limits: {cpu: "1", memory: 128Mi}
