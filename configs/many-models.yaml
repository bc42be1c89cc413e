# Eight simulated models that take turns on fewer GPUs. It needs no weights and no real GPU:
#   forebay up configs/many-models.yaml --gpus 2
# With `ray start`, pass --num-gpus 2. Watch the swaps at /ui, or under `hosts` and `events` in /status.
proxy_location: HeadOnly # a stream through a worker node's proxy would be lost with that node
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: forebay
    import_path: serve_app:build
    args:
      models:
        - model: chat
          engine: simulated
          gpus_per_replica: 1
          simulated: {startup_s: 5, sleep_s: 1, wake_s: 1}
        - model: coder
          engine: simulated
          gpus_per_replica: 1
          simulated: {startup_s: 5, sleep_s: 1, wake_s: 1}
        - model: writer
          engine: simulated
          gpus_per_replica: 1
          simulated: {startup_s: 5, sleep_s: 1, wake_s: 1}
        - model: translator
          engine: simulated
          gpus_per_replica: 1
          simulated: {startup_s: 5, sleep_s: 1, wake_s: 1}
        - model: summariser
          engine: simulated
          gpus_per_replica: 1
          simulated: {startup_s: 5, sleep_s: 1, wake_s: 1}
        - model: tutor
          engine: simulated
          gpus_per_replica: 1
          simulated: {startup_s: 5, sleep_s: 1, wake_s: 1}
        # These two are small, so they can be awake together on one GPU.
        - model: embedder
          engine: simulated
          task: embed
          gpus_per_replica: 1
          simulated: {startup_s: 5, sleep_s: 0.2, wake_s: 0.2, gpu_share: 0.25}
        - model: reranker
          engine: simulated
          task: rerank
          gpus_per_replica: 1
          simulated: {startup_s: 5, sleep_s: 0.2, wake_s: 0.2, gpu_share: 0.25}
    deployments:
      - name: Gateway
        num_replicas: 1
        user_config:
          scaling:
            chat: {min_replicas: 0, max_replicas: 2}
            coder: {min_replicas: 0}
            writer: {min_replicas: 0}
            translator: {min_replicas: 0}
            summariser: {min_replicas: 0}
            tutor: {min_replicas: 0}
            embedder: {min_replicas: 0}
            reranker: {min_replicas: 0}
