# Two simulated replicas whose step takes 20 ms at any batch size, for measuring the serving layer.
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
          slots: 256
          context_tokens: 131072
          prefill_tokens: 131072
          simulated:
            step_ms: 20
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config:
          scaling:
            sim:
              min_replicas: 2
              max_replicas: 2
