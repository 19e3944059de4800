{{- with .Values.valkey }}
{{- if .enabled }}
{{- $name := printf "%s-valkey" (include "gateway.name" $) }}
{{- $release := include "gateway.selector" $ | fromYaml }}
{{- $selector := merge (dict "app.kubernetes.io/component" "valkey") $release }}
{{- $metadata := dict "name" $name "namespace" $.Release.Namespace "labels" (merge (include "gateway.labels" $ | fromYaml) $selector) }}
apiVersion: v1
kind: Service
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: 1  # while it is away, the fronts serve on and keep what they have to write
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- toYaml $selector | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gateway.name" $ }}-node  # which may do nothing
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key, $value := pick . "nodeSelector" "tolerations" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ .image | quote }}
          command: [valkey-server]
          args: [--dir, /data, --appendonly, "yes", --save, "", --requirepass, $(VALKEY_PASSWORD)]
          env:
            {{- include "gateway.valkeyPassword" $ | nindent 12 }}
          ports:
            - name: valkey
              containerPort: 6379
          readinessProbe:
            tcpSocket: {port: valkey}
          resources:
            {{- toYaml .resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .storage }}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: valkey
      from:
        - podSelector:
            matchLabels:
              {{- merge (dict "app.kubernetes.io/component" "front") $release | toYaml | nindent 14 }}
{{- end }}
{{- end }}
{{- end }}
