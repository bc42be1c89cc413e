# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - target:
      kind: RayService
      name: forebay
    patch: |
      - op: replace
        path: /spec/serveConfigV2
        value: |
          http_options: {host: 0.0.0.0, port: 8000}
          applications:
            - name: forebay
              import_path: serve_app:build
              args:
                jobs:
                  store: "off"
                models:
                - context_tokens: 32768
                  engine: vllm
                  gpu: L4
                  model: Qwen/Qwen3-4B-Instruct-2507
                  prefill_tokens: 2048
                  slots: 64
                  vllm:
                    gpu_memory_utilization: 0.9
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
                      Qwen/Qwen3-4B-Instruct-2507:
                        max_replicas: 4
                        min_replicas: 1
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/groupName
        value: l4
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/labels
        value:
          ray.io/accelerator-type: L4
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/rayStartParams/resources
        value: '"{\"accelerator_type:L4\":1}"'
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/affinity
        value:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - key: nvidia.com/gpu.product
                      operator: In
                      values:
                        - NVIDIA-L4
                - matchExpressions:
                    - key: cloud.google.com/gke-accelerator
                      operator: In
                      values:
                        - nvidia-l4
                - matchExpressions:
                    - key: karpenter.k8s.aws/instance-gpu-name
                      operator: In
                      values:
                        - l4
