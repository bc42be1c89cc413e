# Made from configs/a10g.yaml by `python -m deploy.generate`. Edit that file.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../a10g
components:
  - ../../components/redis
patches:
  - target:
      kind: RayService
    patch: |
      - op: add
        path: /spec/serveConfigV2
        value: |
          http_options:
            host: 0.0.0.0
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
                jobs:
                  store: redis
                  deployment: forebay
              deployments:
                - name: Gateway
                  num_replicas: auto
                  autoscaling_config:
                    min_replicas: 2
                    max_replicas: 4
                    upscale_delay_s: 5
                    downscale_delay_s: 600
                    policy:
                      policy_function: serve_app:GatewayScaling
                  user_config:
                    scaling:
                      Qwen/Qwen3-8B:
                        min_replicas: 1
                        max_replicas: 4
                  ray_actor_options:
                    num_cpus: 0
                    resources:
                      gateway: 1
