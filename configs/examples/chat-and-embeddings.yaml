# A chat model and an embedding model behind one address. Each scales by itself, and rests at zero.
# The first request after a rest waits in the gateway while a replica starts.
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: Qwen/Qwen3-4B-Instruct-2507
          name: chat
          engine: vllm
          gpu: L4
          context_tokens: 32768
          slots: 64
        - model: sentence-transformers/all-MiniLM-L6-v2
          name: embeddings
          engine: vllm
          task: embed
          gpu: L4
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config:
          scaling:
            chat:
              min_replicas: 0
              max_replicas: 4
              idle_s: 600
            embeddings:
              min_replicas: 0
              max_replicas: 2
              idle_s: 120
          dialects:
            embedding_model: embeddings
