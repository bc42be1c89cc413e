# Qwen3-14B (Apache 2.0) on A100s, one GPU a replica. It thinks before it answers.
# On the 40 GB GPU, 0.92 of 39.4 GiB, less 27.5 GiB of weights and some working memory, holds
# about 49,000 tokens at 160 KiB each: 64 chats of 800 tokens, or 1 full context.
# The 80 GB GPU has about six times the KV cache: raise slots to 256.
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: Qwen/Qwen3-14B
          engine: vllm
          gpu: A100
          context_tokens: 32768
          slots: 64
          prefill_tokens: 2048
          vllm:
            gpu_memory_utilization: 0.92
    deployments:
      - name: Gateway
        num_replicas: auto
        autoscaling_config: # gateways scale on their own CPU load
          min_replicas: 1
          max_replicas: 4
          upscale_delay_s: 5
          downscale_delay_s: 600
          policy:
            policy_function: serve_app:GatewayScaling
        user_config:
          scaling:
            Qwen/Qwen3-14B:
              min_replicas: 1
              max_replicas: 4
