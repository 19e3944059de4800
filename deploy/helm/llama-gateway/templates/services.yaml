apiVersion: v1
kind: Service
metadata:
  name: {{ include "gateway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
    app.kubernetes.io/component: front
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "gateway.selector" . | nindent 4 }}
    app.kubernetes.io/component: front
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# Fronts read this Service's EndpointSlices, and call the pods of every pool directly.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gateway.name" . }}-nodes
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
    app.kubernetes.io/component: node
spec:
  clusterIP: None
  selector:
    {{- include "gateway.selector" . | nindent 4 }}
    app.kubernetes.io/component: node
  ports:
    - {name: http, port: 8080, targetPort: http}
