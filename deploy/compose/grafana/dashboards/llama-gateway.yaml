apiVersion: 1
providers:
  - name: llama-gateway
    type: file
    options:
      path: /dashboards
