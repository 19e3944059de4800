{{/* A workload's gateway.yaml. Its paths are relative, as the Secret is mounted in the same folder. */}}
{{- define "gateway.config" -}}
{{- $config := deepCopy (.workload.config | default dict) -}}
{{- $owned := dict "host" "service" "port" "service.port" "nodes" "pools" "kubernetes" "pools" "cluster_secret" "auth.existingSecret" "api_keys_file" "auth" "tls" "tls" -}}
{{- range $key, $_ := $config -}}
{{- with get $owned (lower $key) -}}
{{- fail (printf "the chart sets config.%s itself; use the value `%s`" $key .) -}}
{{- end -}}
{{- end -}}
{{- if hasKey ($config.timeouts | default dict) "drain" -}}
{{- fail "the chart sets config.timeouts.drain itself; use the value `drain.seconds`" -}}
{{- end -}}
{{- range $config.api_keys -}}
{{- if or (not (kindIs "map" .)) (hasKey (ternary . dict (kindIs "map" .)) "key") -}}
{{- fail "config.api_keys would put a key in a ConfigMap; use `auth.apiKeys`, or `key_file` with an entry of `auth.existingSecret`" -}}
{{- end -}}
{{- end -}}

{{- $scraper := dict "name" "prometheus" "key_file" "metrics-key" "models" list -}}
{{- $_ := set $config "api_keys" (append ($config.api_keys | default list) $scraper) -}}
{{- $_ := set $config "timeouts" (merge (dict "drain" .root.Values.drain.seconds) ($config.timeouts | default dict)) -}}
{{- $_ := merge $config (dict "host" "0.0.0.0" "port" 8080) -}}
{{/* Not /cache: fronts have none, and SQLite must not lie on a volume that machines share. */}}
{{- if not (regexMatch "(?im)^state:" (toYaml $config)) -}}
{{- $_ := set $config "state" "/tmp/state" -}}
{{- end -}}
{{- if include "gateway.servesTls" . -}}
{{- $_ := set $config "tls" (dict "cert" "tls/tls.crt" "key" "tls/tls.key") -}}
{{- end -}}
{{- if eq .workload.role "front" -}}
{{- if or $config.models $config.models_dir -}}
{{- fail "a front runs no models; put them under `node.config` or `pools.<name>.config`" -}}
{{- end -}}
{{- $service := printf "%s-nodes" (include "gateway.name" .root) -}}
{{- $_ := set $config "kubernetes" (dict "service" $service "namespace" .root.Release.Namespace "port" "http") -}}
{{- if (.root.Values.tls).secret -}}
{{- $_ := merge $config (dict "tls" (dict "ca" "tls/ca.crt") "kubernetes" (dict "tls_name" $service)) -}}
{{- end -}}
{{- $_ := set $config "api_keys_file" "api-keys" -}}
{{- else if not (or $config.models $config.models_dir) -}}
{{- $starter := dict "source" "hf:HuggingFaceTB/SmolLM2-135M-Instruct" "preload" true -}}
{{- $_ := set $config "models" (dict "chat" $starter) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}

{{/* Empty if a workload serves plain HTTP. */}}
{{- define "gateway.servesTls" -}}
{{- $tls := .root.Values.tls | default dict -}}
{{- if and $tls.front (not $tls.secret) -}}
{{- fail "tls.front needs a certificate; name its Secret as `tls.secret`" -}}
{{- end -}}
{{- if and $tls.secret (or $tls.front (ne .workload.role "front")) }}true{{ end -}}
{{- end }}
