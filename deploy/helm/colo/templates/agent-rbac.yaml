apiVersion: v1
kind: ServiceAccount
metadata:
  name: colo-agent
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list $ "agent") | nindent 4 }}
---
# RBAC cannot say "its own node". The admission policies do.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-agent
  labels:
    {{- include "colo.labels" (list $ "agent") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  {{- if include "colo.readsPodsAsNode" . }}
  - apiGroups: [authentication.k8s.io]
    resources: [nodes]
    verbs: ["impersonate:associated-node"]
  - apiGroups: [""]
    resources: [pods]
    verbs: ["impersonate-on:associated-node:list", "impersonate-on:associated-node:watch"]
  {{- else }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- end }}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: colo-agent
  labels:
    {{- include "colo.labels" (list $ "agent") | nindent 4 }}
{{ include "colo.binding" (list $ "agent" "ClusterRole" "colo-agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: colo-agent
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list $ "agent") | nindent 4 }}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: colo-agent
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list $ "agent") | nindent 4 }}
{{ include "colo.binding" (list $ "agent" "Role" "colo-agent") }}
