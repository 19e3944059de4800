healthCheckTimeout: 300
logLevel: warn
globalTTL: 600
startPort: 9000
apiKeys: [plain-secret, "${env.ALICE}"]
macros:
  size: 8192
  server: >
    /opt/none/llama-server --port ${PORT}
    -c ${size}
models:
  coder:
    macros: {size: 32768}
    cmd: |
      # ${server} with two slots
      ${server} \
        -m "${env.MODELS}/my ${MODEL_ID}.gguf" -np 2 -ngl 99 -fa
        --api-key hidden-secret --no-such-flag 3
    env: ["CUDA_VISIBLE_DEVICES=1", "HF_TOKEN=${env.HF_TOKEN}"]
    ttl: 0
    aliases: [gpt-4o, Embed]
    description: Writes code
    filters:
      stripParams: top_k
      setParams: {temperature: 0.2, provider: any}
      setParamsByID:
        "${MODEL_ID}:wild": {temperature: 1.5}
  boxed:
    cmd: >
      docker run --name llama-server -v /srv/gguf:/models:ro ghcr.io/ggml-org/llama.cpp:server-cuda
      -m /models/a.gguf --mmproj /models/eyes.gguf -c 4096
    ttl: 60
  search:
    cmd: ${server} -hf some/embedder -hff e.gguf --embeddings
  vllm:
    cmd: vllm serve big --port 9
    proxy: http://127.0.0.1:9
    useModelName: big
  speech:
    cmd: whisper-server --port ${PORT}
peers:
  box: {proxy: "http://127.0.0.1:9/api", apiKey: "${env.BOX}", models: [small]}
groups:
  always: {swap: false, persistent: true, members: [search]}
hooks:
  on_startup: {preload: [gpt-4o, gone]}
