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
    resources: [pods, nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/eviction, events]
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: colo-agent
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list $ "agent") | nindent 4 }}
{{ include "colo.binding" (list $ "agent" "Role" "colo-agent") }}
