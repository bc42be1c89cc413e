# Llama-2-7B-chat, a gated model. Accept its licence on the hub, then put your token in the environment of
# every node, never in this file, which Ray logs:
#   HF_TOKEN=hf_... forebay up configs/examples/llama-2-7b-chat.yaml
# It has no grouped-query attention: beside 12.6 GiB of weights, an A10G holds about 12,000 tokens
# at 512 KiB each.
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: meta-llama/Llama-2-7b-chat-hf
          engine: vllm
          gpu: A10G
          context_tokens: 4096
          slots: 16
          prefill_tokens: 2048
          vllm:
            gpu_memory_utilization: 0.9
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config:
          scaling:
            meta-llama/Llama-2-7b-chat-hf:
              min_replicas: 1
              max_replicas: 4
