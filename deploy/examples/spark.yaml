# Spark with an online driver and batch executors: a lost executor is replaced, a lost driver is not.
# This pod is the driver, and makes the executors' pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: spark
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: spark
rules:
  - apiGroups: [""]
    resources: [pods, services, configmaps, persistentvolumeclaims]
    verbs: [get, list, watch, create, patch, update, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: spark
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: spark}
subjects:
  - {kind: ServiceAccount, name: spark}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: spark-pi
spec:
  backoffLimit: 1
  template:
    spec:
      serviceAccountName: spark
      restartPolicy: Never
      containers:
        - name: driver
          image: apache/spark:3.5.6
          args:
            - /opt/spark/bin/spark-submit
            - --master=k8s://https://kubernetes.default.svc
            - --deploy-mode=client
            - --conf=spark.driver.host=$(POD_IP)
            - --conf=spark.kubernetes.driver.pod.name=$(POD_NAME)
            - --conf=spark.kubernetes.namespace=$(POD_NAMESPACE)
            - --conf=spark.kubernetes.container.image=apache/spark:3.5.6
            - --conf=spark.executor.instances=4
            - --conf=spark.executor.memory=1g
            - --conf=spark.kubernetes.executor.request.cores=500m
            # These three are all that Colo needs. The last gives every run one profile.
            - --conf=spark.kubernetes.executor.label.colo.dev/class=batch
            - --conf=spark.kubernetes.executor.label.colo.dev/level=4
            - --conf=spark.kubernetes.executor.label.colo.dev/app=spark-pi
            # Evictions are to be expected.
            - --conf=spark.executor.maxNumFailures=100
            - --conf=spark.task.maxFailures=16
            - /opt/spark/examples/src/main/python/pi.py
            - "1000"
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          resources:
            requests: {cpu: "1", memory: 1536Mi}
            limits: {memory: 1536Mi}
