# An example: chat on NVIDIA GPUs and embeddings on CPUs, with monitoring and autoscaling.
node:
  env:
    - name: HF_TOKEN
      valueFrom:
        secretKeyRef: {name: hugging-face, key: token, optional: true}

pools:
  chat:
    image: {variant: cuda}
    runtimeClassName: nvidia
    nodeSelector: {nvidia.com/gpu.present: "true"}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    resources:
      requests: {cpu: "4", memory: 16Gi}
      limits: {nvidia.com/gpu: 1}
    cache:
      persistentVolumeClaim: {claimName: models}  # ReadWriteMany, as the pool's pods share it
    rollout: {maxSurge: 0, maxUnavailable: 1}
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8, busySlots: 6}
    config:
      models:
        chat: {source: "hf:Qwen/Qwen3-8B-GGUF:Q4_K_M", context: 8192, slots: 8, preload: true}
  embed:
    replicas: 2
    config:
      models:
        embed: {source: "hf:sentence-transformers/all-MiniLM-L6-v2", preload: true}

monitoring:
  serviceMonitor: {enabled: true}
  prometheusRule: {enabled: true}
  dashboards: {enabled: true}
