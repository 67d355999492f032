# A Job whose four pods start together or not at all. There is no PodGroup to write.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-together
  annotations:
    colo.dev/gang: "true"
spec:
  parallelism: 4
  completions: 4
  template:
    metadata:
      labels:
        colo.dev/class: batch
    spec:
      restartPolicy: Never
      containers:
        - name: work
          image: busybox
          command: [sleep, "60"]
          resources:
            requests: {cpu: 500m, memory: 256Mi}
