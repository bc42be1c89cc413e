# Three generators and an embedding model that take turns on one 24 GB L4, or spread over more.
# Sleepers keep their weights in host memory, so give the machine 48 GB or more.
# Sleep and wake have not been run on a GPU: see docs/pool.md.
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
          gpu: L4
          context_tokens: 16384
          slots: 32
        - model: Qwen/Qwen2.5-7B-Instruct-AWQ
          name: large
          gpu: L4
          context_tokens: 16384
          slots: 32
        - model: microsoft/Phi-3-mini-4k-instruct
          name: small
          gpu: L4
          slots: 16
        - model: sentence-transformers/all-MiniLM-L6-v2
          name: embeddings
          task: embed
          gpu: L4
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config:
          scaling:
            chat: {min_replicas: 0, max_replicas: 2}
            large: {min_replicas: 0}
            small: {min_replicas: 0}
            embeddings: {min_replicas: 0}
