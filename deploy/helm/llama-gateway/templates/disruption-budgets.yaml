{{- range $name, $workload := include "gateway.workloads" . | fromYaml }}
{{- if .disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ .disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # a model that never loads must not block a machine's drain
  selector:
    matchLabels:
      {{- toYaml .selector | nindent 6 }}
{{- end }}
{{- end }}
