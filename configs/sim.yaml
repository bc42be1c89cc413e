# The simulated engine: no weights and no GPU, for watching Forebay scale and recover.
# `forebay up` supplies the logical GPUs. With `ray start`, pass --num-gpus 4.
proxy_location: HeadOnly # a stream through a worker node's proxy would be lost with that node
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: sim
          engine: simulated
          gpus_per_replica: 1
          slots: 16
          context_tokens: 4096
          simulated:
            step_ms: 20
            prefill_ms_per_token: 0.05
            kv_tokens: 14000 # about what Phi-3-mini has on a T4
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config:
          scaling:
            sim:
              min_replicas: 1
              max_replicas: 4
              reserve: false
