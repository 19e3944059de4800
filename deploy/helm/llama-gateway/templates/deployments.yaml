{{- $secret := include "gateway.secretName" . }}
{{- range $name, $workload := include "gateway.workloads" . | fromYaml }}
{{- $front := eq .role "front" }}
{{- $https := include "gateway.servesTls" (dict "root" $ "workload" .) }}
{{- if and (has (toString .rollout.maxSurge) (list "0" "0%")) (has (toString .rollout.maxUnavailable) (list "0" "0%")) }}
{{- fail (printf "%s could never roll out; with rollout.maxSurge 0, set rollout.maxUnavailable to 1 or more" $name) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  {{- if not $front }}
  progressDeadlineSeconds: 3600  # a pod is not ready until its models are fetched and loaded
  {{- end }}
  strategy:
    rollingUpdate:
      {{- toYaml .rollout | nindent 6 }}
  selector:
    matchLabels:
      {{- toYaml .selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge dict .selector .podLabels | toYaml | nindent 8 }}
      {{- with .podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "gateway.name" $ }}-{{ .role }}
      automountServiceAccountToken: {{ $front }}
      # A Service named llama-gateway would set LLAMA_GATEWAY_PORT to a URL.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $.Values.drain.delaySeconds $.Values.drain.seconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- toYaml .selector | nindent 14 }}
      containers:
        - name: gateway
          {{- $tag := .image.tag | default (printf "%s-%s" $.Chart.AppVersion (.image.variant | default "front")) }}
          image: {{ printf "%s:%s" .image.repository $tag | quote }}
          imagePullPolicy: {{ .image.pullPolicy }}
          args: [serve, --config, /etc/llama-gateway/gateway.yaml]
          env:
            - name: LLAMA_GATEWAY_CLUSTER_SECRET
              valueFrom:
                secretKeyRef:
                  name: {{ $secret }}
                  key: cluster-secret
            {{- if and $front ($.Values.valkey).enabled }}
            {{- include "gateway.valkeyPassword" $ | nindent 12 }}
            - name: LLAMA_GATEWAY_STATE
              value: redis://:$(VALKEY_PASSWORD)@{{ include "gateway.name" $ }}-valkey:6379
            {{- end }}
            {{- with .env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8080
          # /health answers while models download and load, so only readiness waits for them.
          startupProbe:
            httpGet: {path: /health, port: http{{ if $https }}, scheme: HTTPS{{ end }} }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http{{ if $https }}, scheme: HTTPS{{ end }} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http{{ if $https }}, scheme: HTTPS{{ end }} }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ $.Values.drain.delaySeconds | quote }}]
          resources:
            {{- toYaml .resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/llama-gateway, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if not $front }}
            - {name: cache, mountPath: /cache}
            {{- end }}
            {{- if .promptCache }}
            - {name: prompts, mountPath: /prompts}
            {{- end }}
            {{- with .volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          projected:
            defaultMode: 288  # 0440
            sources:
              - configMap:
                  name: {{ $name }}
              - secret:
                  name: {{ $secret }}
                  {{- if not $front }}
                  items:  # clients' keys stay with the fronts
                    {{- $files := list "metrics-key" }}
                    {{- range (.config | default dict).api_keys }}
                    {{- if and (kindIs "map" .) .key_file (not (isAbs (toString .key_file))) }}
                    {{- $files = append $files (clean (toString .key_file)) }}
                    {{- end }}
                    {{- end }}
                    {{- range uniq $files }}
                    - {key: {{ quote . }}, path: {{ quote . }}}
                    {{- end }}
                  {{- end }}
              {{- with ($.Values.tls).secret }}
              - secret:
                  name: {{ quote . }}
                  items:
                    {{- if $front }}
                    - {key: ca.crt, path: tls/ca.crt}
                    {{- end }}
                    {{- if $https }}
                    - {key: tls.crt, path: tls/tls.crt}
                    - {key: tls.key, path: tls/tls.key}
                    {{- end }}
              {{- end }}
        - name: tmp
          emptyDir: {}
        {{- if not $front }}
        - name: cache
          {{- .cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- end }}
        {{- with .promptCache }}
        - name: prompts
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
