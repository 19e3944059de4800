{{- if and .Values.auth.existingSecret .Values.auth.apiKeys }}
{{- fail "give either auth.existingSecret or auth.apiKeys; that Secret's entry `api-keys` holds the keys" }}
{{- end }}
{{- if not .Values.auth.existingSecret }}
{{- $name := include "gateway.secretName" . }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- with .Values.auth.apiKeys }}
{{- $_ := set $data "api-keys" (join "\n" . | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
data:
  {{- range compact (list "api-keys" "cluster-secret" "metrics-key" (and (.Values.valkey).enabled "valkey-password")) }}
  {{ . }}: {{ get $data . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
