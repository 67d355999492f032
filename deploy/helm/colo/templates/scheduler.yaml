{{- $config := .Files.Get "files/scheduler.yaml" -}}
{{- $scheduler := .Values.scheduler -}}
{{- if list 8888 (int .Values.webhook.port) (int $scheduler.healthPort) | uniq | len | ne 3 -}}
{{- fail "webhook.port and scheduler.healthPort must differ from each other, and from the extender's 8888" -}}
{{- end -}}
{{- $metrics := .Values.metrics | default dict -}}
{{- if and $metrics.enabled (list 8888 (int .Values.webhook.port) (int $scheduler.healthPort) (int $metrics.agentPort) | has (int $metrics.extenderPort)) -}}
{{- fail "metrics.extenderPort must differ from metrics.agentPort, webhook.port, scheduler.healthPort and 8888" -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: colo-scheduler
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list . "scheduler") | nindent 4 }}
data:
  scheduler.yaml: |
    {{- trim $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: colo-scheduler
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list . "scheduler") | nindent 4 }}
spec:
  replicas: {{ $scheduler.replicas | default 2 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      # The old pod serves the webhook until the new one does, unless it holds the host's ports.
      maxSurge: {{ $scheduler.hostNetwork | ternary 0 1 }}
      maxUnavailable: {{ $scheduler.hostNetwork | ternary 1 0 }}
  selector:
    matchLabels:
      {{- include "colo.selector" (list . "scheduler") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "colo.labels" (list . "scheduler") | nindent 8 }}
      annotations:
        # The scheduler reads its config once.
        colo.dev/config-hash: {{ sha256sum $config | quote }}
        kubectl.kubernetes.io/default-container: extender
        {{- if $metrics.enabled }}
        {{- include "colo.scrape" $metrics.extenderPort | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: colo-scheduler
      hostNetwork: {{ $scheduler.hostNetwork }}
      {{- include "colo.placement" (list . $scheduler) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "colo.selector" (list . "scheduler") | nindent 14 }}
      containers:
        - name: extender
          {{- include "colo.image" . | nindent 10 }}
          command:
            - colo-extender
            - serve
            # The scheduler's calls stay on the pod's loopback.
            - --listen=127.0.0.1:8888
            # Only the extender beside the leading scheduler acts on pod groups.
            - --lease={{ .Release.Namespace }}/colo-scheduler
            - --webhook-listen={{ .Values.webhook.ipv6 | ternary "[::]" "0.0.0.0" }}:{{ .Values.webhook.port }}
            - --webhook=colo
            - --secret={{ .Release.Namespace }}/colo-webhook
            - --service=colo-webhook
            {{- with .Values.extender.reclaimAfter }}
            - --reclaim-after={{ . }}
            {{- end }}
            {{- with .Values.webhook.host }}
            - {{ print "--webhook-host=" . | quote }}
            {{- end }}
            {{- if $metrics.enabled }}
            - --metrics-listen={{ .Values.webhook.ipv6 | ternary "[::]" "0.0.0.0" }}:{{ $metrics.extenderPort }}
            {{- end }}
          ports:
            {{- if $metrics.enabled }}
            - name: metrics
              containerPort: {{ $metrics.extenderPort }}
            {{- end }}
            - name: webhook
              containerPort: {{ .Values.webhook.port }}
          # Goes on answering until the API server has seen it leave the Service.
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: webhook, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {scheme: HTTPS, port: webhook, path: /livez}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.extender.resources | nindent 12 }}
          {{- include "colo.unprivileged" . | nindent 10 }}
        - name: scheduler
          image: {{ printf "%s:%s" $scheduler.image.repository ($scheduler.image.tag | default (include "colo.schedulerTag" .)) | quote }}
          imagePullPolicy: {{ $scheduler.image.pullPolicy }}
          command:
            - kube-scheduler
            - --config=/etc/colo/scheduler.yaml
            - --leader-elect=true
            - --leader-elect-resource-name=colo-scheduler
            - --leader-elect-resource-namespace={{ .Release.Namespace }}
            - --secure-port={{ $scheduler.healthPort }}
            # Spares it a role in kube-system.
            - --authentication-skip-lookup=true
          # No readiness probe: the webhook's Service should depend on the extender alone.
          livenessProbe:
            httpGet: {scheme: HTTPS, port: {{ $scheduler.healthPort }}, path: /healthz}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            {{- toYaml $scheduler.resources | nindent 12 }}
          volumeMounts:
            - name: config
              mountPath: /etc/colo
              readOnly: true
          {{- include "colo.unprivileged" . | nindent 10 }}
      volumes:
        - name: config
          configMap:
            name: colo-scheduler
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: colo-scheduler
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "colo.labels" (list . "scheduler") | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "colo.selector" (list . "scheduler") | nindent 6 }}
