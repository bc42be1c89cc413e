# Made from configs/a100.yaml by `python -m deploy.generate`. Edit that file.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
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
                  - model: Qwen/Qwen3-14B
                    engine: vllm
                    gpu: A100
                    context_tokens: 32768
                    slots: 64
                    prefill_tokens: 2048
                    vllm:
                      gpu_memory_utilization: 0.92
                jobs:
                  store: 'off'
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
                      Qwen/Qwen3-14B:
                        min_replicas: 1
                        max_replicas: 4
                  ray_actor_options:
                    num_cpus: 0
                    resources:
                      gateway: 1
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/groupName
        value: a100
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/replicas
        value: 1
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/labels
        value:
          ray.io/accelerator-type: A100
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/rayStartParams
        value:
          num-cpus: '8'
          num-gpus: '1'
          resources: '"{\"accelerator_type:A100\": 1}"'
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
                        - NVIDIA-A100-SXM4-40GB
                        - NVIDIA-A100-PCIE-40GB
                        - NVIDIA-A100-SXM4-80GB
                        - NVIDIA-A100-80GB-PCIe
                - matchExpressions:
                    - key: cloud.google.com/gke-accelerator
                      operator: In
                      values:
                        - nvidia-tesla-a100
                        - nvidia-a100-80gb
                - matchExpressions:
                    - key: karpenter.k8s.aws/instance-gpu-name
                      operator: In
                      values:
                        - a100
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
        value:
          requests:
            cpu: '8'
            memory: 48Gi
            nvidia.com/gpu: '1'
          limits:
            memory: 48Gi
            nvidia.com/gpu: '1'
