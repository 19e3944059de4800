model_list:
  - model_name: large
    litellm_params:
      model: hosted_vllm/Qwen/Qwen3
      api_base: http://127.0.0.1:9/v1
      temperature: 0.3
      rpm: 60
  - model_name: large
    litellm_params: {model: hosted_vllm/Qwen/Qwen3, api_base: os.environ/SECOND, temperature: 0.3}
  - model_name: large
    litellm_params: {model: gpt-4o}
  - model_name: search
    litellm_params: {model: openai/embedder, litellm_credential_name: box, max_parallel_requests: 3}
    model_info: {mode: embedding, max_input_tokens: 512}
  - model_name: small
    litellm_params: {model: "ollama_chat/llama3.2:1b", api_base: "http://127.0.0.1:9"}
  - model_name: hosted
    litellm_params: {model: azure/one, api_base: "https://openai-one.example/"}
  - model_name: cloud
    litellm_params: {model: bedrock/any, aws_secret_access_key: hidden-secret}
  - model_name: nameless
    litellm_params: {model: openai/}
  - model_name: "*"
    litellm_params: {model: "openai/*"}
credential_list:
  - credential_name: box
    credential_values: {api_base: "http://127.0.0.1:9/v1", api_key: os.environ/BOX}
litellm_settings:
  drop_params: true
  fallbacks: [{large: [small, cloud]}, {small: [large]}]
router_settings:
  redis_password: hidden-secret
  model_group_alias: {gpt-4: large}
general_settings:
  master_key: os.environ/MASTER
