{{- /* The Secret's data and the caBundle are the extender's. Naming them here would make an upgrade wipe them. */ -}}
apiVersion: v1
kind: Secret
metadata:
  name: colo-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list . "scheduler") | nindent 4 }}
type: Opaque
---
apiVersion: v1
kind: Service
metadata:
  name: colo-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list . "scheduler") | nindent 4 }}
spec:
  selector:
    {{- include "colo.selector" (list . "scheduler") | nindent 4 }}
  ports:
    - name: webhook
      port: 443
      targetPort: webhook
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: colo
  labels:
    {{- include "colo.labels" (list . "scheduler") | nindent 4 }}
webhooks:
  - name: batch.colo.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # Admitted as it is, a batch pod would book ordinary capacity.
    failurePolicy: Fail
    # For sidecars that a later webhook adds.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    clientConfig:
      {{- with .Values.webhook.host }}
      url: https://{{ contains ":" . | ternary (printf "[%s]" .) . }}:{{ $.Values.webhook.port }}/admit
      {{- else }}
      service:
        name: colo-webhook
        namespace: {{ .Release.Namespace | quote }}
        path: /admit
      {{- end }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE, UPDATE]
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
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
