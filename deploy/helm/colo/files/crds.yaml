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
