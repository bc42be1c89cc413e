# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../a100
components:
  - ../../components/redis
patches:
  - target:
      kind: RayService
      name: forebay
    patch: |
      - op: add
        path: /spec/serveConfigV2
        value: |
          http_options: {host: 0.0.0.0, port: 8000}
          applications:
            - name: forebay
              import_path: serve_app:build
              args:
                jobs:
                  deployment: forebay
                  store: redis
                models:
                - context_tokens: 32768
                  engine: vllm
                  gpu: A100
                  model: Qwen/Qwen3-14B
                  prefill_tokens: 2048
                  slots: 64
                  vllm:
                    gpu_memory_utilization: 0.92
              deployments:
                - name: Gateway
                  num_replicas: auto
                  autoscaling_config:
                    min_replicas: 2
                    max_replicas: 4
                    upscale_delay_s: 5
                    downscale_delay_s: 600
                    policy: {policy_function: "serve_app:GatewayScaling"}
                  ray_actor_options: {num_cpus: 0, resources: {gateway: 1}}
                  user_config:
                    scaling:
                      Qwen/Qwen3-14B:
                        max_replicas: 4
                        min_replicas: 1
