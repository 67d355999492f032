# Made by `cargo xtask manifests`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: colo-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Source: colo/templates/priority-classes.yaml
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: colo-batch
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
# The webhook writes this value and policy into pods.
value: -100
preemptionPolicy: Never
description: For batch pods that name no class. Any online pod may preempt them, and no autoscaler need buy nodes for them.
---
# Source: colo/templates/priority-classes.yaml
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: colo-scheduler
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
value: 1000000000
preemptionPolicy: Never
description: For Colo's scheduler. It goes first in the queue, and preempts nobody.
---
# Source: colo/templates/quota.yaml
# Outside kube-system, GKE refuses pods of the critical classes unless a quota covers them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: colo-critical
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
---
# Source: colo/templates/scheduler.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: colo-scheduler
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: colo
      app.kubernetes.io/component: scheduler
---
# Source: colo/templates/agent-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: colo-agent
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
---
# Source: colo/templates/scheduler-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: colo-scheduler
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
---
# Source: colo/templates/webhook.yaml
apiVersion: v1
kind: Secret
metadata:
  name: colo-webhook
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
type: Opaque
---
# Source: colo/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: colo
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
data:
  colo.toml: ""
---
# Source: colo/templates/scheduler.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: colo-scheduler
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
data:
  scheduler.yaml: |
    # Made by `cargo xtask manifests`. Do not edit.
    apiVersion: kubescheduler.config.k8s.io/v1
    clientConnection:
      burst: 2000
      qps: 1000
    extenders:
    - filterVerb: filter
      httpTimeout: 5s
      ignorable: false
      nodeCacheCapable: true
      preemptVerb: preempt
      prioritizeVerb: prioritize
      urlPrefix: http://127.0.0.1:8888
      weight: 31
    - bindVerb: bind
      httpTimeout: 90s
      ignorable: false
      nodeCacheCapable: true
      urlPrefix: http://127.0.0.1:8888
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      leaseDuration: 12s
      renewDeadline: 10s
      resourceName: colo-scheduler
      retryPeriod: 1250ms
    podMaxBackoffSeconds: 1
    profiles:
    - pluginConfig:
      - args:
          defaultingType: List
        name: PodTopologySpread
      - args:
          ignorePreferredTermsOfExistingPods: true
        name: InterPodAffinity
      plugins:
        score:
          enabled:
          - name: TaintToleration
            weight: 60
          - name: NodeAffinity
            weight: 40
          - name: InterPodAffinity
            weight: 40
          - name: PodTopologySpread
            weight: 40
      schedulerName: colo
---
# Source: colo/templates/crds.yaml
# Made by `cargo xtask manifests`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodereports.colo.dev
spec:
  group: colo.dev
  names:
    kind: NodeReport
    plural: nodereports
    singular: nodereport
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.cpu.lendable
      name: Lendable-mCPU
      type: integer
    - jsonPath: .status.memory.lendable
      name: Lendable-Bytes
      type: integer
    - jsonPath: .status.cpu.booked
      name: Booked-mCPU
      type: integer
    - jsonPath: .status.memory.booked
      name: Booked-Bytes
      type: integer
    - jsonPath: .status.cpu.watermark
      name: CPU-Mark
      type: string
    - jsonPath: .status.memory.watermark
      name: Memory-Mark
      type: string
    - jsonPath: .status.batchPods
      name: Batch-Pods
      type: integer
    - jsonPath: .status.heartbeat
      name: Heartbeat
      type: date
    - jsonPath: .status.interference
      name: Interference
      type: string
    - jsonPath: .status.reason
      name: Reason
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What Colo's agent reports of its node.
        properties:
          spec:
            description: "Empty: a report is all status. It has the name of its node, and is written by that node's agent."
            type: object
          status:
            description: The node's load, what it lends, and what it has learnt of its applications.
            nullable: true
            properties:
              agentVersion:
                default: ""
                type: string
              batchPods:
                default: 0
                description: How many batch pods are bound to the node and have not ended.
                format: uint32
                minimum: 0.0
                type: integer
              cpu:
                default:
                  batch: 0
                  booked: 0
                  capacity: 0
                  forecast: 0
                  lendable: 0
                  online: 0
                  owed: 0
                  watermark: Below
                description: In millicores.
                properties:
                  batch:
                    default: 0
                    description: The use of batch.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  booked:
                    default: 0
                    description: What the node's batch pods request.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  capacity:
                    default: 0
                    description: >-
                      What the machine has, without the CPUs that the kubelet has given to single
                      pods.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  forecast:
                    default: 0
                    description: The bound on online's peak in the next hour.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  lendable:
                    default: 0
                    description: What the node offers to batch, or could.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  online:
                    default: 0
                    description: The use of all that is not batch.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  owed:
                    default: 0
                    description: "What the watermarks count: neither batch's CPU beyond its request, nor reclaimable cache."
                    format: uint64
                    minimum: 0.0
                    type: integer
                  watermark:
                    default: Below
                    description: The highest mark that the load is above.
                    enum:
                    - Below
                    - Scheduling
                    - Eviction
                    type: string
                type: object
              evicted:
                description: >-
                  The UIDs of the members of pod groups that Colo has evicted here in the last
                  five minutes.
                items:
                  type: string
                type: array
              heartbeat:
                default: "1970-01-01T00:00:00Z"
                description: When the agent wrote this, by the node's clock.
                type: string
              interference:
                description: The harm that batch is doing to an online workload now.
                nullable: true
                type: string
              memory:
                default:
                  batch: 0
                  booked: 0
                  capacity: 0
                  forecast: 0
                  lendable: 0
                  online: 0
                  owed: 0
                  watermark: Below
                description: In bytes.
                properties:
                  batch:
                    default: 0
                    description: The use of batch.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  booked:
                    default: 0
                    description: What the node's batch pods request.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  capacity:
                    default: 0
                    description: >-
                      What the machine has, without the CPUs that the kubelet has given to single
                      pods.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  forecast:
                    default: 0
                    description: The bound on online's peak in the next hour.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  lendable:
                    default: 0
                    description: What the node offers to batch, or could.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  online:
                    default: 0
                    description: The use of all that is not batch.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  owed:
                    default: 0
                    description: "What the watermarks count: neither batch's CPU beyond its request, nor reclaimable cache."
                    format: uint64
                    minimum: 0.0
                    type: integer
                  watermark:
                    default: Below
                    description: The highest mark that the load is above.
                    enum:
                    - Below
                    - Scheduling
                    - Eviction
                    type: string
                type: object
              namespaces:
                description: What batch pods use now, in the 32 namespaces that use the most CPU.
                items:
                  properties:
                    cpu:
                      default: 0
                      description: In millicores.
                      format: uint64
                      minimum: 0.0
                      type: integer
                    memory:
                      default: 0
                      description: In bytes.
                      format: uint64
                      minimum: 0.0
                      type: integer
                    name:
                      default: ""
                      type: string
                  type: object
                type: array
              profiles:
                description: Of the most intense applications that run or have run here.
                items:
                  description: What a node has learnt of one application.
                  properties:
                    intensity:
                      default:
                        cpu: 0.0
                        disk: 0.0
                        memory: 0.0
                        network: 0.0
                      description: >-
                        One pod's mean use, in units of what comes with one core of a common server.
                        Unknown is 0.
                      properties:
                        cpu:
                          default: 0.0
                          format: double
                          type: number
                        disk:
                          default: 0.0
                          format: double
                          type: number
                        memory:
                          default: 0.0
                          format: double
                          type: number
                        network:
                          default: 0.0
                          format: double
                          type: number
                      type: object
                    name:
                      default: ""
                      description: The namespace, a slash, and the pods' `colo.dev/app` label or top owner.
                      type: string
                    seconds:
                      default: 0
                      description: >-
                        How long it has been watched, which is its weight when nodes' profiles are
                        merged.
                      format: uint64
                      minimum: 0.0
                      type: integer
                  type: object
                type: array
              reason:
                description: Why the node does not lend.
                nullable: true
                type: string
              state:
                default: Observing
                enum:
                - Lending
                - Draining
                - Observing
                - Restored
                type: string
            type: object
        required:
        - spec
        title: NodeReport
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: colo/templates/agent-rbac.yaml
# RBAC cannot say "its own node". The admission policies do.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-agent
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
  # To learn whether a scraper's token may read the series that name a pod.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [colo.dev]
    resources: [nodereports]
    verbs: [get, create]
  - apiGroups: [colo.dev]
    resources: [nodereports/status]
    verbs: [patch, update]
---
# Source: colo/templates/scheduler-rbac.yaml
# The extender's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-scheduler
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, resourcequotas]
    verbs: [list, watch]
  # It annotates pods, lifts their gate, and undoes a commit that fell short. The policy
  # colo-only-bells confines what it creates.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [pods/status, resourcequotas/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [create]
  - apiGroups: [scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [list, watch, create, patch, delete]
  # A pod may name one of Volcano's or the older coscheduling plugin's.
  - apiGroups: [scheduling.volcano.sh, scheduling.sigs.k8s.io]
    resources: [podgroups]
    verbs: [get]
  # To learn whether a scraper's token may read the series that name a namespace.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [scheduling.x-k8s.io]
    resources: [podgroups/status]
    verbs: [patch]
  - apiGroups: [colo.dev]
    resources: [nodereports]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [colo]
    verbs: [get, list, watch, patch]
---
# Source: colo/templates/user-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-edit
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [create, update, patch, delete, deletecollection]
---
# Source: colo/templates/user-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-view
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [get, list, watch]
---
# Source: colo/templates/user-rbac.yaml
# Bind it to Prometheus's account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-metrics-reader
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
rules:
  - nonResourceURLs: [/metrics/workloads]
    verbs: [get]
---
# Source: colo/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: colo-agent
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: colo-agent
subjects:
  - kind: ServiceAccount
    name: colo-agent
    namespace: "colo-system"
---
# Source: colo/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: colo-kube-scheduler
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:kube-scheduler
subjects:
  - kind: ServiceAccount
    name: colo-scheduler
    namespace: "colo-system"
---
# Source: colo/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: colo-volume-scheduler
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:volume-scheduler
subjects:
  - kind: ServiceAccount
    name: colo-scheduler
    namespace: "colo-system"
---
# Source: colo/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: colo-scheduler
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: colo-scheduler
subjects:
  - kind: ServiceAccount
    name: colo-scheduler
    namespace: "colo-system"
---
# Source: colo/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: colo-agent
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [colo]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [colo-agent]
    verbs: [get]
---
# Source: colo/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: colo-scheduler
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [colo-scheduler]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [colo-webhook]
    verbs: [get, update]
---
# Source: colo/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: colo-agent
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: colo-agent
subjects:
  - kind: ServiceAccount
    name: colo-agent
    namespace: "colo-system"
---
# Source: colo/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: colo-scheduler
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: colo-scheduler
subjects:
  - kind: ServiceAccount
    name: colo-scheduler
    namespace: "colo-system"
---
# Source: colo/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: colo-webhook
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
  ports:
    - name: webhook
      port: 443
      targetPort: webhook
---
# Source: colo/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: colo-agent
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
  annotations:
    # Argo CD deletes the last wave first, so the agents still have their rights as they stop.
    argocd.argoproj.io/sync-wave: "1"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: colo
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # One agent a node: the new one adopts what the old one leaves in force.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: colo
        app.kubernetes.io/component: agent
        app.kubernetes.io/version: "0.1.0"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9465"
    spec:
      serviceAccountName: colo-agent
      hostPID: true
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      containers:
        - name: agent
          image: "colo:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - colo-agent
            - --node=$(NODE_NAME)
            - --config-map=colo-system/colo
            # A stop hands over to the next agent, unless the DaemonSet shows that none will come.
            - --keep-on-exit
            - --daemon-set=colo-system/colo-agent
            # Not under `ports`: that would book the node's port, and a node on which another pod
            # holds it would get no agent.
            - --metrics-listen=[$(POD_IP)]:9465
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          resources:
            {}
          # Each probe starts a process, so there is no readiness probe: started is ready.
          # Neither depends on the API server.
          startupProbe:
            exec:
              command: [colo, status]
            periodSeconds: 2
            timeoutSeconds: 20
            failureThreshold: 90
          livenessProbe:
            exec:
              command: [colo, status]
            periodSeconds: 60
            timeoutSeconds: 20
            failureThreshold: 2
          volumeMounts:
            # Cgroups, pins and resctrl. A BPF filesystem that the agent mounts must outlive it.
            - name: sys-fs
              mountPath: /sys/fs
              mountPropagation: Bidirectional
            # debugfs, for the scheduler's features. Its parent, since a kernel may have no such directory.
            - name: sys-kernel
              mountPath: /sys/kernel
              mountPropagation: HostToContainer
            - name: state
              mountPath: /var/lib/colo
            - name: run-colo
              mountPath: /run/colo
            - name: run-nri
              mountPath: /run/nri
      volumes:
        - name: sys-fs
          hostPath:
            path: /sys/fs
            type: Directory
        - name: sys-kernel
          hostPath:
            path: /sys/kernel
            type: Directory
        - name: state
          hostPath:
            path: /var/lib/colo
            type: DirectoryOrCreate
        # NRI's directory and not its socket, which may be absent or be made anew.
        - name: run-colo
          hostPath:
            path: /run/colo
            type: DirectoryOrCreate
        - name: run-nri
          hostPath:
            path: /run/nri
            type: DirectoryOrCreate
---
# Source: colo/templates/scheduler.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: colo-scheduler
  namespace: "colo-system"
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      # The old pod serves the webhook until the new one does, unless it holds the host's ports.
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: colo
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels:
        app.kubernetes.io/name: colo
        app.kubernetes.io/component: scheduler
        app.kubernetes.io/version: "0.1.0"
      annotations:
        # The scheduler reads its config once.
        colo.dev/config-hash: "7a017a19f22f6f8b07003e67ba78a41114a525d2c4153d52f73b3fe16dbbb2e2"
        kubectl.kubernetes.io/default-container: extender
        prometheus.io/scrape: "true"
        prometheus.io/port: "9466"
    spec:
      serviceAccountName: colo-scheduler
      hostNetwork: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity: {}
      priorityClassName: colo-scheduler
      tolerations: []
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: colo
              app.kubernetes.io/component: scheduler
      containers:
        - name: extender
          image: "colo:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - colo-extender
            - serve
            # The scheduler's calls stay on the pod's loopback.
            - --listen=127.0.0.1:8888
            # Only the extender beside the leading scheduler acts on pod groups.
            - --lease=colo-system/colo-scheduler
            - --webhook-listen=0.0.0.0:9443
            - --webhook=colo
            - --secret=colo-system/colo-webhook
            - --service=colo-webhook
            - --metrics-listen=0.0.0.0:9466
          ports:
            - name: metrics
              containerPort: 9466
            - name: webhook
              containerPort: 9443
          # Goes on answering until the API server has seen it leave the Service.
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: webhook, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {scheme: HTTPS, port: webhook, path: /livez}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
        - name: scheduler
          image: "registry.k8s.io/kube-scheduler:v1.34.3"
          imagePullPolicy: IfNotPresent
          command:
            - kube-scheduler
            - --config=/etc/colo/scheduler.yaml
            - --leader-elect=true
            - --leader-elect-resource-name=colo-scheduler
            - --leader-elect-resource-namespace=colo-system
            - --secure-port=10269
            # Spares it a role in kube-system.
            - --authentication-skip-lookup=true
          # No readiness probe: the webhook's Service should depend on the extender alone.
          livenessProbe:
            httpGet: {scheme: HTTPS, port: 10269, path: /healthz}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - name: config
              mountPath: /etc/colo
              readOnly: true
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
      volumes:
        - name: config
          configMap:
            name: colo-scheduler
---
# Source: colo/templates/webhook.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: colo
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
webhooks:
  - name: batch.colo.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 10
    clientConfig:
      service:
        name: colo-webhook
        namespace: "colo-system"
        path: /admit
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    # Admitted as it is, a batch pod would book ordinary capacity.
    failurePolicy: Fail
    # For sidecars that a later webhook adds.
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE, UPDATE]
    # Colo's own pods have no such label.
    objectSelector:
      matchExpressions:
        - {key: colo.dev/class, operator: Exists}
    matchConditions:
      # A selector cannot ignore letter case, as the agent does. A misspelt class is sent, to be refused.
      - name: not-online
        expression: "!(object.metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() in ['', 'online'])"
      # Any other update, such as the removal of a finalizer, must work with the webhook down.
      - name: newly-labelled
        expression: >-
          request.operation == 'CREATE' || ['colo.dev/class', 'colo.dev/level'].exists(key,
            object.metadata.?labels[?key].orValue('') != oldObject.metadata.?labels[?key].orValue(''))
      - name: not-critical
        expression: object.spec.?priority.orValue(0) < 2000000000
      - name: not-static
        expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
      # A trigger pod has some of a member's labels.
      - name: not-a-bell
        expression: "!(object.spec.?nodeName.orValue('') == 'bell.colo.invalid')"
  - name: groups.colo.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 10
    clientConfig:
      service:
        name: colo-webhook
        namespace: "colo-system"
        path: /admit
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    # Admitted as it is, a member could start without its group, or never.
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      # Other schedulers use the same marks. A batch member meets another entry.
      - name: colos
        expression: object.spec.?schedulerName.orValue('') == 'colo'
      - name: marked
        expression: >-
          [object.metadata.?labels.orValue({}), object.metadata.?annotations.orValue({})].exists(marks,
            marks.exists(key, marks[key] != '' && key.matches('pod-group|^gang[.]|/group-name$|^colo[.]dev/(gang|min-member)$')))
      - name: not-static
        expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
      # A trigger pod has some of a member's labels.
      - name: not-a-bell
        expression: "!(object.spec.?nodeName.orValue('') == 'bell.colo.invalid')"
  - name: owners.colo.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 10
    clientConfig:
      service:
        name: colo-webhook
        namespace: "colo-system"
        path: /admit
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    failurePolicy: Fail
    rules:
      # A Job's template cannot change.
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [CREATE, UPDATE]}
    matchConditions:
      - name: marked
        expression: >-
          [object, oldObject].exists(owner, owner != null && (
            owner.metadata.?annotations[?'colo.dev/gang'].hasValue() ||
            owner.spec.?template.?metadata.?annotations[?'colo.dev/gang'].hasValue() ||
            owner.metadata.?annotations[?'scheduling.volcano.sh/group-min-member'].hasValue() && has(owner.spec.template) && (
              owner.spec.template.?metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() == 'batch' ||
              owner.spec.template.spec.?schedulerName.orValue('') == 'colo' ||
              (owner.spec.template.spec.?containers.orValue([]) + owner.spec.template.spec.?initContainers.orValue([])).exists(container, [container.?resources.?requests.orValue({}), container.?resources.?limits.orValue({})].exists(list, list.exists(name, name.startsWith('kubernetes.io/batch-')))))))
      # The removal of a finalizer must work with the webhook down.
      - name: not-deleted
        expression: "!has(object.metadata.deletionTimestamp)"
  - name: requests.colo.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 10
    clientConfig:
      service:
        name: colo-webhook
        namespace: "colo-system"
        path: /admit
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    # Admitted as it is, the pod would pass every quota and watermark.
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      # Such a pod meets the first entry, unless it is critical.
      - name: not-labelled
        expression: >-
          object.metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() != 'batch' ||
          object.spec.?priority.orValue(0) >= 2000000000
      - name: borrows
        expression: >-
          (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(container, [container.?resources.?requests.orValue({}), container.?resources.?limits.orValue({})].exists(list, list.exists(name, name.startsWith('kubernetes.io/batch-'))))
      - name: not-static
        expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
      # A trigger pod has some of a member's labels.
      - name: not-a-bell
        expression: "!(object.spec.?nodeName.orValue('') == 'bell.colo.invalid')"
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-own-report
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:colo-system:colo-agent'
  variables:
    # Empty for a token that is bound to no node, which then may do nothing.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  matchConstraints:
    resourceRules:
      - apiGroups: [colo.dev]
        apiVersions: ["*"]
        resources: [nodereports, nodereports/status]
        operations: [CREATE, UPDATE]
  validations:
    - expression: object.metadata.name == variables.node
      reason: Forbidden
      message: an agent may write only its own node's report
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-own-node
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:colo-system:colo-agent'
  variables:
    # Empty for a token that is bound to no node, which then may do nothing.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: batch
      expression: "['kubernetes.io/batch-cpu', 'kubernetes.io/batch-memory']"
    # Each pair is compared both ways, so that what is added and what is removed both show.
    - name: pairs
      expression: "[[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]]"
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes/status]
        operations: [UPDATE]
  validations:
    - expression: object.metadata.name == variables.node
      reason: Forbidden
      message: an agent may change only its own node
    # A write to the status can change labels and annotations too, but not the spec.
    - expression: >-
        variables.pairs.all(p,
          p[0].metadata.all(k, k == 'managedFields' || p[0].metadata[?k] == p[1].metadata[?k]) &&
          p[0].status.all(k, k in ['capacity', 'allocatable']
            ? p[0].status[k].all(r, r in variables.batch || p[0].status[k][?r] == p[1].status[?k][?r])
            : p[0].status[?k] == p[1].status[?k]))
      reason: Forbidden
      message: an agent may change only the batch resources of its node
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-own-pod-status
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:colo-system:colo-agent'
  variables:
    # Empty for a token that is bound to no node, which then may do nothing.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: pairs
      expression: "[[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]]"
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/status]
        operations: [UPDATE]
  validations:
    - expression: variables.node != '' && oldObject.spec.?nodeName.orValue('') == variables.node
      reason: Forbidden
      message: an agent may mark only the pods of its own node
    - expression: >-
        variables.pairs.all(p,
          p[0].metadata.all(k, k == 'managedFields' || p[0].metadata[?k] == p[1].metadata[?k]) &&
          p[0].status.all(k, k == 'conditions'
            ? p[0].status[k].all(c, c.type == 'DisruptionTarget' || c in p[1].status[?k].orValue([]))
            : p[0].status[?k] == p[1].status[?k]))
      reason: Forbidden
      message: an agent may change only a pod's DisruptionTarget condition
---
# Source: colo/templates/agent-policies.yaml
# An Eviction does not name the pod's node, so the next policy walks the pods of the namespace.
# Only a label can keep that work, and its failures, off other evictions. This one demands it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-marked-evictions
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:colo-system:colo-agent'
  variables:
    # Empty for a token that is bound to no node, which then may do nothing.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/eviction]
        operations: [CREATE]
  validations:
    - expression: object.metadata.?labels[?'colo.dev/evictor'].orValue('') == 'agent'
      reason: Forbidden
      message: an agent's Eviction must be labelled colo.dev/evictor=agent
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-own-pods
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:colo-system:colo-agent'
  variables:
    # Empty for a token that is bound to no node, which then may do nothing.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  paramKind:
    apiVersion: v1
    kind: Pod
  matchConstraints:
    objectSelector:
      matchLabels:
        colo.dev/evictor: agent
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/eviction]
        operations: [CREATE]
  validations:
    - expression: >-
        params.metadata.name != request.name ||
        (variables.node != '' && params.spec.?nodeName.orValue('') == variables.node)
      reason: Forbidden
      message: an agent may evict only the pods of its own node
---
# Source: colo/templates/autoscaler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-hpa-of-deployment
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Ignore
  paramKind:
    apiVersion: apps/v1
    kind: Deployment
  matchConstraints:
    resourceRules:
      - apiGroups: [autoscaling]
        apiVersions: [v2]
        resources: ["horizontalpodautoscalers"]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: batch-target
      expression: >-
        object.spec.scaleTargetRef.name == params.metadata.name &&
        object.spec.scaleTargetRef.kind == 'Deployment' &&
        params.spec.template.?metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() == 'batch'
  validations:
    - expression: >-
        !object.spec.?metrics.orValue([]).exists(metric,
          metric.?resource.?target.?type.or(metric.?containerResource.?target.?type).orValue('') == 'Utilization')
      message: >-
        batch pods request no ordinary CPU or memory, so a HorizontalPodAutoscaler cannot scale
        them by Utilization. Give it a target of type AverageValue
---
# Source: colo/templates/autoscaler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-hpa-of-statefulset
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Ignore
  paramKind:
    apiVersion: apps/v1
    kind: StatefulSet
  matchConstraints:
    resourceRules:
      - apiGroups: [autoscaling]
        apiVersions: [v2]
        resources: ["horizontalpodautoscalers"]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: batch-target
      expression: >-
        object.spec.scaleTargetRef.name == params.metadata.name &&
        object.spec.scaleTargetRef.kind == 'StatefulSet' &&
        params.spec.template.?metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() == 'batch'
  validations:
    - expression: >-
        !object.spec.?metrics.orValue([]).exists(metric,
          metric.?resource.?target.?type.or(metric.?containerResource.?target.?type).orValue('') == 'Utilization')
      message: >-
        batch pods request no ordinary CPU or memory, so a HorizontalPodAutoscaler cannot scale
        them by Utilization. Give it a target of type AverageValue
---
# Source: colo/templates/autoscaler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-batch-under-hpa
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Ignore
  paramKind:
    apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
  matchConstraints:
    resourceRules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: ["deployments","statefulsets"]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: batch-target
      expression: >-
        params.spec.scaleTargetRef.name == object.metadata.name &&
        params.spec.scaleTargetRef.kind == request.kind.kind &&
        object.spec.template.?metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() == 'batch'
  validations:
    - expression: >-
        !params.spec.?metrics.orValue([]).exists(metric,
          metric.?resource.?target.?type.or(metric.?containerResource.?target.?type).orValue('') == 'Utilization')
      message: >-
        batch pods request no ordinary CPU or memory, so a HorizontalPodAutoscaler cannot scale
        them by Utilization. Give it a target of type AverageValue
---
# Source: colo/templates/batch-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-batch-for-life
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    # It matches if the pod has the label before or after.
    objectSelector:
      matchExpressions:
        - {key: colo.dev/class, operator: Exists}
    resourceRules:
      # A write to the status can change labels too.
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status]
        operations: [UPDATE]
  matchConditions:
    # A pod that was labelled while it ran has its own requests, or the default scheduler.
    - name: converted
      expression: >-
        oldObject.metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() == 'batch' &&
        oldObject.?status.?qosClass.orValue('') == 'BestEffort' &&
        oldObject.spec.schedulerName != 'default-scheduler'
  validations:
    - expression: object.metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() == 'batch'
      reason: Forbidden
      message: a pod that was created as batch stays batch, so create a new pod without colo.dev/class
---
# Source: colo/templates/runtime-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-no-batch-vms
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  paramKind:
    apiVersion: node.k8s.io/v1
    kind: RuntimeClass
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    objectSelector:
      matchExpressions:
        - {key: colo.dev/class, operator: Exists}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  matchConditions:
    - name: batch-in-this-class
      expression: >-
        object.spec.?runtimeClassName.orValue('') == params.metadata.name &&
        object.metadata.labels['colo.dev/class'].lowerAscii() == 'batch' &&
        object.spec.?priority.orValue(0) < 2000000000
  variables:
    # No field says so. An unknown handler that declares a memory overhead is taken for one.
    - name: looksLikeVm
      expression: >-
        params.handler.matches('kata|firecracker|kuasar|qemu') ||
        (params.?overhead.?podFixed[?'memory'].hasValue() && !params.handler.matches('runc|crun|youki|nvidia|runsc|gvisor'))
    - name: declared
      expression: params.metadata.?annotations[?'colo.dev/virtual-machine'].orValue('').lowerAscii()
  validations:
    - expression: variables.declared == 'false' || (variables.declared == '' && !variables.looksLikeVm)
      reason: Forbidden
      message: >-
        a batch pod cannot run in a virtual machine, which would be sized from limits of 0. Remove
        colo.dev/class or runtimeClassName. If the RuntimeClass starts no virtual machine, annotate
        it colo.dev/virtual-machine=false
---
# Source: colo/templates/scheduler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-only-bells
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: scheduler
      expression: request.userInfo.username == 'system:serviceaccount:colo-system:colo-scheduler'
  variables:
    # Each pair is compared both ways, so that what is added and what is removed both show.
    - name: pairs
      expression: "[[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]]"
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  validations:
    - expression: object.spec.?nodeName.orValue('') == 'bell.colo.invalid'
      reason: Forbidden
      message: the extender may create pods only on the node bell.colo.invalid
---
# Source: colo/templates/scheduler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-own-pod-fields
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: scheduler
      expression: request.userInfo.username == 'system:serviceaccount:colo-system:colo-scheduler'
  variables:
    # Each pair is compared both ways, so that what is added and what is removed both show.
    - name: pairs
      expression: "[[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]]"
  matchConstraints:
    resourceRules:
      # A write to the status can change labels and annotations too.
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status]
        operations: [UPDATE]
  validations:
    - expression: >-
        variables.pairs.all(p,
          p[0].metadata.all(k, k == 'annotations'
            ? p[0].metadata[k].all(a, a.startsWith('colo.dev/') || p[0].metadata[k][?a] == p[1].metadata[?k][?a])
            : k in ['managedFields', 'generation'] || p[0].metadata[?k] == p[1].metadata[?k]) &&
          p[0].spec.all(k, k == 'schedulingGates'
            ? p[0].spec[k].all(gate, gate.name == 'colo.dev/group' || gate in p[1].spec[?k].orValue([]))
            : p[0].spec[?k] == p[1].spec[?k]))
      reason: Forbidden
      message: the scheduler may change only a pod's status, its colo.dev annotations and Colo's gate
---
# Source: colo/templates/scheduler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: colo-only-ca-bundle
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: scheduler
      expression: request.userInfo.username == 'system:serviceaccount:colo-system:colo-scheduler'
  variables:
    # Each pair is compared both ways, so that what is added and what is removed both show.
    - name: pairs
      expression: "[[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]]"
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations]
        operations: [UPDATE]
  validations:
    - expression: >-
        variables.pairs.all(p,
          p[0].?webhooks.orValue([]).all(a, p[1].?webhooks.orValue([]).exists(b,
            a.all(k, k == 'clientConfig'
              ? a[k].all(c, c == 'caBundle' || a[k][?c] == b[k][?c])
              : a[?k] == b[?k]))))
      reason: Forbidden
      message: the extender may change only the webhook's caBundle
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-own-report
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-own-report
  validationActions: [Deny]
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-own-node
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-own-node
  validationActions: [Deny]
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-own-pod-status
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-own-pod-status
  validationActions: [Deny]
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-marked-evictions
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-marked-evictions
  validationActions: [Deny]
---
# Source: colo/templates/agent-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-own-pods
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-own-pods
  validationActions: [Deny]
  paramRef:
    selector: {}
    # With no pod in the namespace, the answer should be the usual 404.
    parameterNotFoundAction: Allow
---
# Source: colo/templates/autoscaler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-hpa-of-deployment
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-hpa-of-deployment
  validationActions: [Warn]
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
---
# Source: colo/templates/autoscaler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-hpa-of-statefulset
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-hpa-of-statefulset
  validationActions: [Warn]
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
---
# Source: colo/templates/autoscaler-policies.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-batch-under-hpa
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-batch-under-hpa
  validationActions: [Warn]
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
---
# Source: colo/templates/batch-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-batch-for-life
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-batch-for-life
  validationActions: [Deny]
---
# Source: colo/templates/runtime-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-no-batch-vms
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-no-batch-vms
  validationActions: [Deny]
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
---
# Source: colo/templates/scheduler-policies.yaml
# Whoever may create any pod may act as any service account.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-only-bells
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-only-bells
  validationActions: [Deny]
---
# Source: colo/templates/scheduler-policies.yaml
# So may whoever can change a pod's image.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-own-pod-fields
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-own-pod-fields
  validationActions: [Deny]
---
# Source: colo/templates/scheduler-policies.yaml
# A webhook that is aimed elsewhere, or at other objects, can rewrite anything.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: colo-only-ca-bundle
  labels:
    app.kubernetes.io/name: colo
    app.kubernetes.io/component: scheduler
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: colo-only-ca-bundle
  validationActions: [Deny]
