# Outside kube-system, GKE refuses pods of the critical classes unless a quota covers them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: colo-critical
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list . "agent") | nindent 4 }}
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
