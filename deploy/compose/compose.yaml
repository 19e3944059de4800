# One gateway with Prometheus and Grafana, on this machine's loopback.
# docs/guide/5-production.md has the steps.
name: llama-gateway

services:
  gateway:
    build:
      context: ../..
    image: llama-gateway:0.1.0-cpu
    command: [serve, --config, /etc/llama-gateway/gateway.yaml]
    environment:
      LLAMA_GATEWAY_API_KEYS: ${API_KEY:?set API_KEY to the key that clients will send}
      HF_TOKEN:
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      - ./gateway:/etc/llama-gateway:ro  # a folder, so that the gateway sees an editor replace the file
      - cache:/cache
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 135s  # longer than timeouts.drain
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/llama-gateway/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/llama-gateway-traffic.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana:/etc/grafana/provisioning:ro
      - ../helm/llama-gateway/files/dashboards:/dashboards:ro
    restart: unless-stopped

volumes:
  cache:
  prometheus:
