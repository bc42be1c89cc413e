# Qwen3-8B (Apache 2.0) on 24 GB A10Gs, one GPU a replica. It thinks before it answers.
# 0.92 of 22 GiB, less 15.3 GiB of weights and some working memory, holds about 28,000 tokens
# at 144 KiB each: 32 chats of 900 tokens, or 1 full context.
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: Qwen/Qwen3-8B
          engine: vllm
          gpu: A10G
          context_tokens: 16384
          slots: 32
          prefill_tokens: 2048
          vllm:
            gpu_memory_utilization: 0.92
    deployments:
      - name: Gateway
        num_replicas: auto
        autoscaling_config: # gateways scale on their own CPU load
          min_replicas: 1
          max_replicas: 2
          upscale_delay_s: 5
          downscale_delay_s: 600
          policy:
            policy_function: serve_app:GatewayScaling
        user_config:
          scaling:
            Qwen/Qwen3-8B:
              min_replicas: 1
              max_replicas: 4
