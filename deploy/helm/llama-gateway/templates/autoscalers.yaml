{{- range $name, $workload := include "gateway.workloads" . | fromYaml }}
{{- if .autoscaling.enabled }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
{{- fail (printf "%s: autoscaling.minReplicas is above autoscaling.maxReplicas" $name) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ $name }}
  minReplicas: {{ .autoscaling.minReplicas }}
  maxReplicas: {{ .autoscaling.maxReplicas }}
  {{- if eq .role "front" }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .autoscaling.cpuPercent }}}
  {{- else }}
  metrics:
    {{- range $metric, $target := dict "queue_depth" .autoscaling.queueDepth "slots_busy" .autoscaling.busySlots }}
    - type: Pods
      pods:
        metric: {name: llama_gateway_{{ $metric }}}
        target: {type: AverageValue, averageValue: {{ $target | quote }}}
    {{- end }}
  # A new pod takes minutes to load, and one that leaves takes its prompt caches with it.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Percent, value: 100, periodSeconds: 180}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
  {{- end }}
{{- end }}
{{- end }}
