{{/* Names, labels and the list of workloads. */}}

{{/* Short enough that "-node-<pool>" still fits in 63 characters. */}}
{{- define "gateway.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{/* A release's name may hold dots, but a Service's may not. */}}
{{- $name = replace "." "-" $name -}}
{{- if gt (len $name) 37 -}}
{{- printf "%s-%s" (trunc 30 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "gateway.secretName" -}}
{{- .Values.auth.existingSecret | default (include "gateway.name" .) -}}
{{- end }}

{{- define "gateway.valkeyPassword" -}}
- name: VALKEY_PASSWORD
  valueFrom:
    secretKeyRef:
      name: {{ include "gateway.secretName" . }}
      key: valkey-password
{{- end }}

{{/* Prometheus's `job` for both roles, which keeps one release's alerts and graphs from another's. */}}
{{- define "gateway.job" -}}
{{ .Release.Namespace }}/{{ include "gateway.name" . }}
{{- end }}

{{- define "gateway.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gateway.labels" -}}
{{ include "gateway.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The front and each pool, by object name, as YAML: its values, with `role` and `selector` added. */}}
{{- define "gateway.workloads" -}}
{{- $name := include "gateway.name" . -}}
{{- $release := include "gateway.selector" . | fromYaml -}}
{{- $selector := merge (dict "app.kubernetes.io/component" "front") $release -}}
{{- $all := dict (printf "%s-front" $name) (merge (dict "role" "front" "selector" $selector) .Values.front) -}}
{{- range $pool, $changes := .Values.pools | default (dict "default" dict) -}}
{{- $selector := merge (dict "app.kubernetes.io/component" "node" "llama-gateway/pool" $pool) $release -}}
{{- $values := mergeOverwrite (deepCopy $.Values.node) (deepCopy $changes) (dict "role" "node" "selector" $selector) -}}
{{/* A volume has one source, so two must not be merged. */}}
{{- $_ := set $values "cache" ($changes.cache | default $.Values.node.cache) -}}
{{- $_ := set $values "promptCache" dict -}}
{{- with $prompts := ($values.config | default dict).prompt_cache -}}
{{- $prompts = ternary $prompts (dict "size" $prompts) (kindIs "map" $prompts) -}}
{{- if not $prompts.dir -}}
{{- $_ := set $values.config "prompt_cache" (merge (dict "dir" "/prompts") $prompts) -}}
{{- $_ := set $values "promptCache" ($changes.promptCache | default $.Values.node.promptCache | default (dict "emptyDir" dict)) -}}
{{- end -}}
{{- end -}}
{{- $_ := set $all (printf "%s-node-%s" $name $pool) $values -}}
{{- end -}}
{{- toYaml $all -}}
{{- end }}
