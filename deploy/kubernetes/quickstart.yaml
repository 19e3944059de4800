# One gateway that serves the starter model, without Helm. For fronts and pools, use the chart.
#
#   kubectl create secret generic llama-gateway --from-literal=api-keys="$(openssl rand -hex 24)"
#   kubectl apply -f quickstart.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: llama-gateway
data:
  gateway.yaml: |
    host: 0.0.0.0
    api_keys_file: api-keys
    models:
      chat:
        source: hf:HuggingFaceTB/SmolLM2-135M-Instruct
        preload: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama-gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: llama-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: llama-gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # the Service below would set LLAMA_GATEWAY_PORT to a URL
      terminationGracePeriodSeconds: 145  # preStop, then timeouts.drain
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: llama-gateway:0.1.0-cpu  # build it, and name your registry here
          args: [serve, --config, /etc/llama-gateway/gateway.yaml]
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/llama-gateway, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: llama-gateway}
              - secret: {name: llama-gateway}
        - {name: tmp, emptyDir: {}}
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: llama-gateway
spec:
  selector: {app.kubernetes.io/name: llama-gateway}
  ports:
    - {name: http, port: 8080, targetPort: http}
