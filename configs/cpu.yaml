# A small chat model on the CPU, for a laptop.
proxy_location: HeadOnly # a stream through a worker node's proxy would be lost with that node
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          engine: transformers
          slots: 16
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config:
          scaling:
            HuggingFaceTB/SmolLM2-135M-Instruct:
              min_replicas: 1
              max_replicas: 1
