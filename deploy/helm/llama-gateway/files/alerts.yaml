# Written by `python -m deploy.monitoring`; edit deploy/monitoring/.
groups:
- name: llama-gateway
  rules:
  - alert: LlamaGatewayAbsent
    expr: absent(llama_gateway_config_valid{job="llama-gateway",role!="node"})
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No gateway that takes clients' requests answers Prometheus.
      runbook: docs/reference/alerts.md#llamagatewayabsent
  - alert: LlamaGatewayDown
    expr: up{job="llama-gateway"} == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }} does not answer Prometheus.'
      runbook: docs/reference/alerts.md#llamagatewaydown
  - alert: LlamaGatewayNoNodes
    expr: sum by (namespace, job, instance) (llama_gateway_nodes{job="llama-gateway",role="front",state="ready"}) == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: The front {{ $labels.instance }} has no ready node.
      runbook: docs/reference/alerts.md#llamagatewaynonodes
  - alert: LlamaGatewayRequestsFailing
    expr: sum by (namespace, job, model) (rate(llama_gateway_requests_total{job="llama-gateway",role!="node",code=~"internal_error|backend_failed|model_unavailable|usage_unavailable|keys_unavailable|store_unavailable|backend_stalled"}[5m])) / sum by (namespace, job, model) (rate(llama_gateway_requests_total{job="llama-gateway",role!="node"}[5m])) > 0.05
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: Over 5% of the requests for {{ $labels.model }} fail through no fault of their own.
      runbook: docs/reference/alerts.md#llamagatewayrequestsfailing
  - alert: LlamaGatewayQueueFull
    expr: sum by (namespace, job, model) (rate(llama_gateway_requests_total{job="llama-gateway",role!="node",code="queue_full"}[5m])) > 0
    for: 10m
    labels:
      severity: critical
    annotations:
      summary: Requests for {{ $labels.model }} are turned away because its queue is full.
      runbook: docs/reference/alerts.md#llamagatewayqueuefull
  - alert: LlamaGatewayBacklog
    expr: sum by (namespace, job, model) (llama_gateway_queue_depth{job="llama-gateway",role!="front"}) > sum by (namespace, job, model) (llama_gateway_slots{job="llama-gateway",role!="front"})
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: More requests wait for {{ $labels.model }} than it has slots.
      runbook: docs/reference/alerts.md#llamagatewaybacklog
  - alert: LlamaGatewaySlowFirstToken
    expr: histogram_quantile(0.95, sum by (le, namespace, job, model) (rate(llama_gateway_time_to_first_token_seconds_bucket{job="llama-gateway",role!="front"}[5m]))) > 30
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: One request in twenty for {{ $labels.model }} waits over 30 s for its first token.
      runbook: docs/reference/alerts.md#llamagatewayslowfirsttoken
  - alert: LlamaGatewayBackendsCrashing
    expr: sum by (namespace, job, instance, model) (increase(llama_gateway_backend_restarts_total{job="llama-gateway"}[15m])) > 2.5
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }} lost a backend of {{ $labels.model }} three times in 15 minutes.'
      runbook: docs/reference/alerts.md#llamagatewaybackendscrashing
  - alert: LlamaGatewayLoadFailing
    expr: sum by (namespace, job, instance, model) (increase(llama_gateway_backend_loads_total{job="llama-gateway",role!="front",outcome="error"}[15m])) > 0 unless sum by (namespace, job, instance, model) (llama_gateway_backends{job="llama-gateway",role!="front",state="ready"}) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.model }} does not load on {{ $labels.instance }}.'
      runbook: docs/reference/alerts.md#llamagatewayloadfailing
  - alert: LlamaGatewayRequestQuarantined
    expr: sum by (namespace, job, model) (increase(llama_gateway_quarantines_total{job="llama-gateway",role!="front"}[15m])) > 0
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: A request passed the checks and still took down backends of {{ $labels.model }}.
      runbook: docs/reference/alerts.md#llamagatewayrequestquarantined
  - alert: LlamaGatewayModelsThrashing
    expr: sum by (namespace, job, instance) (increase(llama_gateway_evictions_total{job="llama-gateway",role!="front"}[15m])) > 10
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }} keeps unloading models to make room for others.'
      runbook: docs/reference/alerts.md#llamagatewaymodelsthrashing
  - alert: LlamaGatewayConfigInvalid
    expr: llama_gateway_config_valid{job="llama-gateway"} == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }} ignores a faulty config, and would not start with it.'
      runbook: docs/reference/alerts.md#llamagatewayconfiginvalid
  - alert: LlamaGatewayStateDown
    expr: llama_gateway_state_up{job="llama-gateway",role!="node"} == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }} cannot write usage, and enforces budgets and rates alone.'
      runbook: docs/reference/alerts.md#llamagatewaystatedown
