apiVersion: v1
kind: ServiceAccount
metadata:
  name: colo-scheduler
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list $ "scheduler") | nindent 4 }}
{{- /* What a scheduler reads grows with each version, and the cluster's own roles keep step. */}}
{{- range list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: colo-{{ . }}
  labels:
    {{- include "colo.labels" (list $ "scheduler") | nindent 4 }}
{{ include "colo.binding" (list $ "scheduler" "ClusterRole" (print "system:" .)) }}
{{- end }}
---
# The extender's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-scheduler
  labels:
    {{- include "colo.labels" (list $ "scheduler") | nindent 4 }}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: colo-scheduler
  labels:
    {{- include "colo.labels" (list $ "scheduler") | nindent 4 }}
{{ include "colo.binding" (list $ "scheduler" "ClusterRole" "colo-scheduler") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: colo-scheduler
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list $ "scheduler") | nindent 4 }}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: colo-scheduler
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list $ "scheduler") | nindent 4 }}
{{ include "colo.binding" (list $ "scheduler" "Role" "colo-scheduler") }}
