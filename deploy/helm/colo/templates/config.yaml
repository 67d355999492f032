apiVersion: v1
kind: ConfigMap
metadata:
  name: colo
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list . "agent") | nindent 4 }}
data:
  {{- dict "colo.toml" .Values.config | toYaml | nindent 2 }}
