# Spot L4s, or else spot T4s, or else the same on demand. One replica is always on demand. See docs/spot.md.
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: Qwen/Qwen3-4B-Instruct-2507
          spot: true
          gpu:
            - L4
            - type: T4
              slots: 16
          context_tokens: 8192
          slots: 64
          vllm:
            dtype: float16 # a T4 has no bfloat16, and a stream moves only between replicas of one precision
    deployments:
      - name: Gateway
        user_config:
          scaling:
            Qwen/Qwen3-4B-Instruct-2507:
              min_replicas: 2
              min_on_demand: 1
              max_replicas: 8
