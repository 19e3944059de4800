{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $confined := kindIs "slice" $policy.nodeEgress }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gateway.name" . }}-front
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gateway.selector" . | nindent 6 }}
      app.kubernetes.io/component: front
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
      {{- with $policy.clients }}
      from:
        {{- concat . ($policy.monitoring | default list) | toYaml | nindent 8 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gateway.name" . }}-nodes
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gateway.selector" . | nindent 6 }}
      app.kubernetes.io/component: node
  policyTypes: [Ingress{{ if $confined }}, Egress{{ end }}]
  ingress:
    - ports:
        - port: http
      from:
        - podSelector:
            matchLabels:
              {{- include "gateway.selector" . | nindent 14 }}
              app.kubernetes.io/component: front
        {{- with $policy.monitoring }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if $confined }}
  egress:
    {{- toYaml $policy.nodeEgress | nindent 4 }}
  {{- end }}
{{- end }}
