{{/* What the entries share. */}}
{{- define "colo.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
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
namespaceSelector:
  matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
{{- end }}

{{/* Takes the expression for a pod's spec. */}}
{{- define "colo.namesBatchResource" -}}
({{ . }}.?containers.orValue([]) + {{ . }}.?initContainers.orValue([])).exists(container, [container.?resources.?requests.orValue({}), container.?resources.?limits.orValue({})].exists(list, list.exists(name, name.startsWith('kubernetes.io/batch-'))))
{{- end }}

{{/* Entries of `matchConditions`. */}}
{{- define "colo.webhookExemptions" -}}
- name: not-static
  expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
# A trigger pod has some of a member's labels.
- name: not-a-bell
  expression: "!({{ include "colo.isTriggerPod" . }})"
{{- end }}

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
    {{- include "colo.webhook" . | nindent 4 }}
    # Admitted as it is, a batch pod would book ordinary capacity.
    failurePolicy: Fail
    # For sidecars that a later webhook adds.
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE, UPDATE]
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
      {{- include "colo.webhookExemptions" . | nindent 6 }}
  {{- if .Values.webhook.groups }}
  - name: groups.colo.dev
    {{- include "colo.webhook" . | nindent 4 }}
    # Admitted as it is, a member could start without its group, or never.
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      # Other schedulers use the same marks. A batch member meets another entry.
      - name: colos
        expression: object.spec.?schedulerName.orValue('') == 'colo'
      - name: marked
        expression: >-
          [object.metadata.?labels.orValue({}), object.metadata.?annotations.orValue({})].exists(marks,
            marks.exists(key, marks[key] != '' && key.matches('pod-group|^gang[.]|/group-name$|^colo[.]dev/(gang|min-member)$')))
      {{- include "colo.webhookExemptions" . | nindent 6 }}
  - name: owners.colo.dev
    {{- include "colo.webhook" . | nindent 4 }}
    failurePolicy: Fail
    rules:
      # A Job's template cannot change.
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [CREATE, UPDATE]}
    matchConditions:
      - name: marked
        expression: >-
          [object, oldObject].exists(owner, owner != null && (
            owner.metadata.?annotations[?'colo.dev/gang'].hasValue() ||
            owner.spec.?template.?metadata.?annotations[?'colo.dev/gang'].hasValue() ||
            owner.metadata.?annotations[?'scheduling.volcano.sh/group-min-member'].hasValue() && has(owner.spec.template) && (
              owner.spec.template.?metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() == 'batch' ||
              owner.spec.template.spec.?schedulerName.orValue('') == 'colo' ||
              {{ include "colo.namesBatchResource" "owner.spec.template.spec" }})))
      # The removal of a finalizer must work with the webhook down.
      - name: not-deleted
        expression: "!has(object.metadata.deletionTimestamp)"
  {{- end }}
  - name: requests.colo.dev
    {{- include "colo.webhook" . | nindent 4 }}
    # Admitted as it is, the pod would pass every quota and watermark.
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      # Such a pod meets the first entry, unless it is critical.
      - name: not-labelled
        expression: >-
          object.metadata.?labels[?'colo.dev/class'].orValue('').lowerAscii() != 'batch' ||
          object.spec.?priority.orValue(0) >= 2000000000
      - name: borrows
        expression: >-
          {{ include "colo.namesBatchResource" "object.spec" }}
      {{- include "colo.webhookExemptions" . | nindent 6 }}
