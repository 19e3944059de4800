{{- $name := include "gateway.name" . }}
{{- $labels := include "gateway.labels" . | fromYaml }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge dict $labels .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gateway.selector" $ | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .interval }}
      authorization:
        credentials:
          name: {{ include "gateway.secretName" $ }}
          key: metrics-key
      {{- with ($.Values.tls).secret }}
      tlsConfig:
        serverName: {{ $name }}-nodes
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
      relabelings:
        {{- if ($.Values.tls).secret }}
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: {{ if $.Values.tls.front }}node|front{{ else }}node{{ end }}
          targetLabel: __scheme__
          replacement: https
        {{- end }}
        - targetLabel: job
          replacement: {{ include "gateway.job" $ }}
        # Both roles count a request. Dashboards and alerts choose one of them by this label.
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: role
        - sourceLabels: [__meta_kubernetes_pod_name]
          targetLabel: instance
{{- end }}
{{- end }}
{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge dict $labels .labels | toYaml | nindent 4 }}
spec:
  {{- $job := printf "job=%q" (include "gateway.job" $) }}
  {{- $.Files.Get "files/alerts.yaml" | replace `job="llama-gateway"` $job | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboards }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge dict $labels .labels | toYaml | nindent 4 }}
data:
  {{- ($.Files.Glob "files/dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
{{- end }}
