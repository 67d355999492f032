{{- /* The cluster adds these rules to its own roles `view`, `edit` and `admin`. */ -}}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-{{ $role }}
  labels:
    {{- include "colo.labels" (list $ "scheduler") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [{{ $verbs }}]
{{- end }}
---
# Bind it to Prometheus's account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: colo-metrics-reader
  labels:
    {{- include "colo.labels" (list $ "agent") | nindent 4 }}
rules:
  - nonResourceURLs: [/metrics/workloads]
    verbs: [get]
