# Qwen3-32B (Apache 2.0), too large for one L4, spread by tensor parallelism over four on one node.
# Each GPU takes 15.3 GiB of weights and 64 KiB of each token's cache, so a replica holds
# about 57,000 tokens: 64 chats of 900 tokens.
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: Qwen/Qwen3-32B
          engine: vllm
          gpu: L4
          gpus_per_replica: 4
          context_tokens: 32768
          slots: 64
          prefill_tokens: 2048
          vllm:
            gpu_memory_utilization: 0.9
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config:
          scaling:
            Qwen/Qwen3-32B:
              min_replicas: 1
              max_replicas: 2
