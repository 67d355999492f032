# Colo's own image, which deploy/Dockerfile builds.
image:
  repository: colo
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The agents' colo.toml. They apply a change without a restart.
config: ""

# Where Colo's pods reach the API server, if not by the Service `kubernetes`.
apiServer:
  host: ""
  port: 443

agent:
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  # A request would preempt on a fully booked node. No limit: the agent is needed most when the
  # node is short.
  resources: {}
  # Read pods by constrained impersonation of the node, so only the node's own. `auto` does from
  # Kubernetes 1.36.
  readPodsAsNode: auto
  # How many nodes an upgrade takes at a time. Protection holds while an agent is replaced.
  maxUnavailable: 10%

# Each pod runs the stock kube-scheduler and the extender. One schedules, and all serve the webhook.
scheduler:
  replicas: 2
  image:
    repository: registry.k8s.io/kube-scheduler
    # Default: the cluster's version.
    tag: ""
    pullPolicy: IfNotPresent
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # The chart's own class, which is high and never preempts.
  priorityClassName: colo-scheduler
  # For a control plane that cannot reach pods' addresses.
  hostNetwork: false
  # Not 10259, which the cluster's own scheduler may hold on the host's network.
  healthPort: 10269
  resources:
    requests:
      cpu: 100m
      memory: 128Mi

extender:
  # Evict for a namespace whose pods have waited this long below its fair share, such as 2m.
  reclaimAfter: ""
  resources:
    requests:
      cpu: 50m
      memory: 64Mi

webhook:
  port: 9443
  # Listen on IPv6, for a cluster whose pods have that first.
  ipv6: false
  # A name or address at which the API server reaches the port, if not by the Service.
  host: ""
  timeoutSeconds: 10
  # Review Jobs that are gangs, and the members of Colo's pod groups that are not batch.
  groups: true

metrics:
  # Serve Prometheus metrics on each pod's address, and annotate the pods for scraping.
  # An agent's address is its node's. Without this, agents answer as their config says.
  enabled: true
  agentPort: 9465
  extenderPort: 9466

# Install the PodGroup CRD, unless the cluster has one. It is never deleted, and
# `helm template` never prints it.
podGroupCrd: true

uninstall:
  # Include the pre-delete hook. `auto` leaves it out of `helm template`, since a tool that knows
  # nothing of hooks would run it at once.
  hook: auto
  # Evict the batch pods that remain, rather than refuse.
  evict: false
  # How long agents get to answer, at each of two steps.
  agentSeconds: 30
  # How long evicted pods get to end.
  evictSeconds: 180
