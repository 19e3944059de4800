# docs/reference/kubernetes.md has the steps, and docs/reference/configuration.md explains `config`.

imagePullSecrets: []

auth:
  # A Secret of yours with the entries api-keys (one key a line), cluster-secret, metrics-key and,
  # with `valkey`, valkey-password (letters and digits).
  # Without one the chart makes them up and keeps them across upgrades. That needs `helm install`:
  # `helm template` and Argo CD cannot read the cluster, and would make new ones each time.
  existingSecret: ""
  # Clients' keys, in place of a made-up one. Each is a line of a file of keys, such as "SECRET name=ann".
  apiKeys: []

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager makes. With it, fronts call nodes by HTTPS.
  # The certificate must be for the name of the nodes' Service, such as llama-gateway-nodes.
  secret: ""
  front: false  # fronts serve HTTPS with it too; add the names that clients use

# In a rollout a pod serves on for `delaySeconds`, until everyone has seen that it is leaving.
# Then it refuses new work, and its streams have `seconds` to finish.
drain:
  delaySeconds: 10
  seconds: 120

service:
  type: ClusterIP
  port: 8080
  annotations: {}

# Fronts take clients' requests, check their keys and choose a node.
front:
  image:
    repository: llama-gateway
    tag: ""  # default: <appVersion>-front
    pullPolicy: IfNotPresent
  replicas: 2
  config: {}  # gateway configuration, such as named api_keys, limits and cors_origins
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 2Gi}  # see Memory in docs/reference/limits.md
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 200  # of the request; a front uses one core at most
  rollout: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []

# Nodes run the models. Every pool starts from these values.
node:
  image:
    repository: llama-gateway
    tag: ""  # default: <appVersion>-<variant>
    variant: cpu  # cpu, cuda or vulkan
    pullPolicy: IfNotPresent
  replicas: 1
  config: {}  # gateway configuration; with no `models` or `models_dir`, the starter model as `chat`
  resources:
    requests: {cpu: "1", memory: 2Gi}
  # The source of the volume for downloads, such as {persistentVolumeClaim: {claimName: models}}.
  cache: {}  # default: an emptyDir
  # Likewise for saved conversations, if `config` has a `prompt_cache` with no `dir`.
  promptCache: {}
  autoscaling:  # needs an adapter for the custom metrics API
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    queueDepth: 2  # waiting requests per pod
    busySlots: 3  # per pod; keeps a pool that is busy but has no queue from shrinking
  rollout: {maxSurge: 1, maxUnavailable: 0}  # with no spare GPU: {maxSurge: 0, maxUnavailable: 1}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []

# By name, what each pool changes in `node`. With none there is one pool, `default`.
pools: {}

# A Valkey in which the fronts share usage, made keys and keys' limits. Without one, each front has its own, and
# forgets them with its pod. For a server of your own, set LLAMA_GATEWAY_STATE in `front.env`.
valkey:
  enabled: false
  image: docker.io/valkey/valkey:8.1
  storage: 1Gi
  storageClassName: ""
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  clients: []  # peers that may reach the fronts; with none, anyone who has a key
  monitoring:  # peers that may scrape both roles
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  nodeEgress: null  # a list of egress rules confines the nodes; [] lets nothing out

# The first two need the Prometheus Operator, and the third Grafana's dashboard sidecar.
monitoring:
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
