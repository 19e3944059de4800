{{- /* No checksum ties the pods to these: the gateway reloads a changed file, and keeps its models up. */}}
{{- range $name, $workload := include "gateway.workloads" . | fromYaml }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
data:
  gateway.yaml: |
    {{- include "gateway.config" (dict "root" $ "workload" .) | nindent 4 }}
{{- end }}
