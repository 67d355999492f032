# Made by `cargo xtask manifests`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.x-k8s.io
spec:
  group: scheduling.x-k8s.io
  names:
    kind: PodGroup
    plural: podgroups
    shortNames:
    - pg
    singular: podgroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.minMember
      name: Min-Member
      type: integer
    - jsonPath: .status.scheduled
      name: Scheduled
      type: integer
    - jsonPath: .status.reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Pods that are scheduled all or nothing.
        properties:
          spec:
            description: What a group needs.
            properties:
              minMember:
                description: "How many members must have a node before any is bound: 1 to 4,096."
                format: int32
                nullable: true
                type: integer
              minResources:
                additionalProperties:
                  x-kubernetes-int-or-string: true
                description: No member is bound until this much fits. The rest is then held for five minutes.
                type: object
              scheduleTimeoutSeconds:
                description: "How long one attempt may hold room: 60 at most, and by default."
                format: int32
                nullable: true
                type: integer
            type: object
          status:
            description: How a group stands.
            nullable: true
            properties:
              failed:
                default: 0
                description: Members that have failed.
                format: int32
                type: integer
              message:
                default: ""
                description: The rule and the pods concerned.
                type: string
              phase:
                default: ""
                description: Pending, Scheduling, Running, Finished or Failed.
                type: string
              reason:
                default: ""
                description: Why it waits, or Scheduled.
                type: string
              running:
                default: 0
                description: Members that run.
                format: int32
                type: integer
              scheduled:
                default: 0
                description: Members that have a node.
                format: int32
                type: integer
              succeeded:
                default: 0
                description: Members that have succeeded.
                format: int32
                type: integer
            type: object
        required:
        - spec
        title: PodGroup
        type: object
    served: true
    storage: true
    subresources:
      status: {}
