# A front runs no models. It spreads requests over nodes, which are gateways with the same secret:
#
#   LLAMA_GATEWAY_CLUSTER_SECRET=... llama-gateway serve --config config/front.yaml
#
# On Kubernetes, write `kubernetes: {service: NAME}` in place of `nodes`.
# See docs/concepts/cluster.md.

nodes:
  - http://node-1:8080
  - http://node-2:8080
