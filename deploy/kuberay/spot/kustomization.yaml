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
                - context_tokens: 8192
                  gpu:
                  - L4
                  - slots: 16
                    type: T4
                  model: Qwen/Qwen3-4B-Instruct-2507
                  slots: 64
                  spot: true
                  vllm:
                    dtype: float16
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
                        max_replicas: 8
                        min_on_demand: 1
                        min_replicas: 2
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/affinity
        value:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - key: cloud.google.com/gke-spot
                      operator: NotIn
                      values:
                        - 'true'
                    - key: eks.amazonaws.com/capacityType
                      operator: NotIn
                      values:
                        - SPOT
                    - key: karpenter.sh/capacity-type
                      operator: NotIn
                      values:
                        - spot
                    - key: kubernetes.azure.com/scalesetpriority
                      operator: NotIn
                      values:
                        - spot
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/affinity
        value:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - key: cloud.google.com/gke-spot
                      operator: NotIn
                      values:
                        - 'true'
                    - key: eks.amazonaws.com/capacityType
                      operator: NotIn
                      values:
                        - SPOT
                    - key: karpenter.sh/capacity-type
                      operator: NotIn
                      values:
                        - spot
                    - key: kubernetes.azure.com/scalesetpriority
                      operator: NotIn
                      values:
                        - spot
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/groupName
        value: l4-spot
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/labels
        value:
          ray.io/accelerator-type: L4
          ray.io/market-type: spot
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/rayStartParams/resources
        value: '"{\"accelerator_type:L4\":1}"'
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/metadata/annotations
        value:
          cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          forebay/scheduling: 4b75311aa9918b9b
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
                    - key: cloud.google.com/gke-spot
                      operator: In
                      values:
                        - 'true'
                - matchExpressions:
                    - key: nvidia.com/gpu.product
                      operator: In
                      values:
                        - NVIDIA-L4
                    - key: eks.amazonaws.com/capacityType
                      operator: In
                      values:
                        - SPOT
                - matchExpressions:
                    - key: nvidia.com/gpu.product
                      operator: In
                      values:
                        - NVIDIA-L4
                    - key: karpenter.sh/capacity-type
                      operator: In
                      values:
                        - spot
                - matchExpressions:
                    - key: nvidia.com/gpu.product
                      operator: In
                      values:
                        - NVIDIA-L4
                    - key: kubernetes.azure.com/scalesetpriority
                      operator: In
                      values:
                        - spot
                - matchExpressions:
                    - key: cloud.google.com/gke-accelerator
                      operator: In
                      values:
                        - nvidia-l4
                    - key: cloud.google.com/gke-spot
                      operator: In
                      values:
                        - 'true'
                - matchExpressions:
                    - key: cloud.google.com/gke-accelerator
                      operator: In
                      values:
                        - nvidia-l4
                    - key: eks.amazonaws.com/capacityType
                      operator: In
                      values:
                        - SPOT
                - matchExpressions:
                    - key: cloud.google.com/gke-accelerator
                      operator: In
                      values:
                        - nvidia-l4
                    - key: karpenter.sh/capacity-type
                      operator: In
                      values:
                        - spot
                - matchExpressions:
                    - key: cloud.google.com/gke-accelerator
                      operator: In
                      values:
                        - nvidia-l4
                    - key: kubernetes.azure.com/scalesetpriority
                      operator: In
                      values:
                        - spot
                - matchExpressions:
                    - key: karpenter.k8s.aws/instance-gpu-name
                      operator: In
                      values:
                        - l4
                    - key: cloud.google.com/gke-spot
                      operator: In
                      values:
                        - 'true'
                - matchExpressions:
                    - key: karpenter.k8s.aws/instance-gpu-name
                      operator: In
                      values:
                        - l4
                    - key: eks.amazonaws.com/capacityType
                      operator: In
                      values:
                        - SPOT
                - matchExpressions:
                    - key: karpenter.k8s.aws/instance-gpu-name
                      operator: In
                      values:
                        - l4
                    - key: karpenter.sh/capacity-type
                      operator: In
                      values:
                        - spot
                - matchExpressions:
                    - key: karpenter.k8s.aws/instance-gpu-name
                      operator: In
                      values:
                        - l4
                    - key: kubernetes.azure.com/scalesetpriority
                      operator: In
                      values:
                        - spot
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/tolerations/-
        value:
          effect: NoSchedule
          key: cloud.google.com/gke-spot
          value: 'true'
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/tolerations/-
        value:
          effect: NoSchedule
          key: eks.amazonaws.com/capacityType
          value: SPOT
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/tolerations/-
        value:
          effect: NoSchedule
          key: karpenter.sh/capacity-type
          value: spot
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/tolerations/-
        value:
          effect: NoSchedule
          key: kubernetes.azure.com/scalesetpriority
          value: spot
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/lifecycle/preStop/exec/command/2
        value: timeout 30 ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "The pod is terminating" --deadline-remaining-seconds 10 && while wget -q -T 5 -O /dev/null http://127.0.0.1:52365/api/local_raylet_healthz; do sleep 2; done
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/-
        value:
          groupName: t4-spot
          replicas: 0
          minReplicas: 0
          maxReplicas: 1000
          labels:
            ray.io/accelerator-type: T4
            ray.io/market-type: spot
          rayStartParams:
            num-cpus: '3'
            num-gpus: '1'
            resources: '"{\"accelerator_type:T4\":1}"'
          template:
            metadata:
              labels:
                app.kubernetes.io/name: forebay
                app.kubernetes.io/part-of: forebay
              annotations:
                cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
                forebay/scheduling: 4b75311aa9918b9b
            spec:
              securityContext:
                runAsNonRoot: true
                runAsUser: 1000
                runAsGroup: 1000
                fsGroup: 1000
                seccompProfile:
                  type: RuntimeDefault
              terminationGracePeriodSeconds: 1260
              affinity:
                nodeAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    nodeSelectorTerms:
                      - matchExpressions:
                          - key: nvidia.com/gpu.product
                            operator: In
                            values:
                              - Tesla-T4
                          - key: cloud.google.com/gke-spot
                            operator: In
                            values:
                              - 'true'
                      - matchExpressions:
                          - key: nvidia.com/gpu.product
                            operator: In
                            values:
                              - Tesla-T4
                          - key: eks.amazonaws.com/capacityType
                            operator: In
                            values:
                              - SPOT
                      - matchExpressions:
                          - key: nvidia.com/gpu.product
                            operator: In
                            values:
                              - Tesla-T4
                          - key: karpenter.sh/capacity-type
                            operator: In
                            values:
                              - spot
                      - matchExpressions:
                          - key: nvidia.com/gpu.product
                            operator: In
                            values:
                              - Tesla-T4
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: In
                            values:
                              - spot
                      - matchExpressions:
                          - key: cloud.google.com/gke-accelerator
                            operator: In
                            values:
                              - nvidia-tesla-t4
                          - key: cloud.google.com/gke-spot
                            operator: In
                            values:
                              - 'true'
                      - matchExpressions:
                          - key: cloud.google.com/gke-accelerator
                            operator: In
                            values:
                              - nvidia-tesla-t4
                          - key: eks.amazonaws.com/capacityType
                            operator: In
                            values:
                              - SPOT
                      - matchExpressions:
                          - key: cloud.google.com/gke-accelerator
                            operator: In
                            values:
                              - nvidia-tesla-t4
                          - key: karpenter.sh/capacity-type
                            operator: In
                            values:
                              - spot
                      - matchExpressions:
                          - key: cloud.google.com/gke-accelerator
                            operator: In
                            values:
                              - nvidia-tesla-t4
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: In
                            values:
                              - spot
                      - matchExpressions:
                          - key: karpenter.k8s.aws/instance-gpu-name
                            operator: In
                            values:
                              - t4
                          - key: cloud.google.com/gke-spot
                            operator: In
                            values:
                              - 'true'
                      - matchExpressions:
                          - key: karpenter.k8s.aws/instance-gpu-name
                            operator: In
                            values:
                              - t4
                          - key: eks.amazonaws.com/capacityType
                            operator: In
                            values:
                              - SPOT
                      - matchExpressions:
                          - key: karpenter.k8s.aws/instance-gpu-name
                            operator: In
                            values:
                              - t4
                          - key: karpenter.sh/capacity-type
                            operator: In
                            values:
                              - spot
                      - matchExpressions:
                          - key: karpenter.k8s.aws/instance-gpu-name
                            operator: In
                            values:
                              - t4
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: In
                            values:
                              - spot
              tolerations:
                - effect: NoSchedule
                  key: nvidia.com/gpu
                  operator: Exists
                - effect: NoSchedule
                  key: cloud.google.com/gke-spot
                  value: 'true'
                - effect: NoSchedule
                  key: eks.amazonaws.com/capacityType
                  value: SPOT
                - effect: NoSchedule
                  key: karpenter.sh/capacity-type
                  value: spot
                - effect: NoSchedule
                  key: kubernetes.azure.com/scalesetpriority
                  value: spot
              readinessGates:
                - conditionType: forebay/takes-clients
              containers:
                - name: ray
                  image: forebay:0.1.0
                  securityContext:
                    allowPrivilegeEscalation: false
                    capabilities:
                      drop:
                        - ALL
                  resources:
                    limits:
                      memory: 12Gi
                      nvidia.com/gpu: '1'
                    requests:
                      cpu: '3'
                      memory: 12Gi
                      nvidia.com/gpu: '1'
                  env:
                    - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
                      value: '1'
                    - name: RAY_SERVE_ENABLE_HA_PROXY
                      value: '1'
                    - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
                      value: '3600'
                    - name: RAY_SERVE_HAPROXY_MAXCONN
                      value: '20000'
                    - name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
                      value: |-
                        leastconn
                            timeout http-request 10s
                            option http-ignore-probes
                            no option splice-request
                            option srvtcpka
                            srvtcpka-idle 5s
                            srvtcpka-intvl 5s
                            default-server tcp-ut 20s
                    - name: RAY_SERVE_HAPROXY_HEALTH_CHECK_FALL
                      value: '24'
                    - name: RAY_SERVE_HAPROXY_TIMEOUT_CONNECT_S
                      value: '60'
                    - name: RAY_process_group_cleanup_enabled
                      value: 'true'
                    - name: RAY_worker_niceness
                      value: '0'
                    - name: RAY_USAGE_STATS_ENABLED
                      value: '0'
                    - name: VLLM_NO_USAGE_STATS
                      value: '1'
                    - name: HF_HOME
                      value: /cache/huggingface
                    - name: HF_TOKEN
                      valueFrom:
                        secretKeyRef:
                          key: hf-token
                          name: forebay
                          optional: true
                  volumeMounts:
                    - name: model-cache
                      mountPath: /cache
                    - name: shm
                      mountPath: /dev/shm
                  livenessProbe:
                    exec:
                      command:
                        - wget
                        - -q
                        - -T
                        - '5'
                        - -O
                        - /dev/null
                        - http://127.0.0.1:52365/api/local_raylet_healthz
                    initialDelaySeconds: 30
                    timeoutSeconds: 6
                    failureThreshold: 120
                    periodSeconds: 5
                  readinessProbe:
                    exec:
                      command:
                        - wget
                        - -q
                        - -T
                        - '5'
                        - -O
                        - /dev/null
                        - http://127.0.0.1:52365/api/local_raylet_healthz
                    initialDelaySeconds: 30
                    timeoutSeconds: 6
                    failureThreshold: 120
                    periodSeconds: 5
                  lifecycle:
                    preStop:
                      exec:
                        command:
                          - bash
                          - -c
                          - timeout 30 ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "The pod is terminating" --deadline-remaining-seconds 10 && while wget -q -T 5 -O /dev/null http://127.0.0.1:52365/api/local_raylet_healthz; do sleep 2; done
              volumes:
                - name: model-cache
                  emptyDir: {}
                - name: shm
                  emptyDir:
                    medium: Memory
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/-
        value:
          groupName: l4
          replicas: 1
          minReplicas: 0
          maxReplicas: 1000
          labels:
            ray.io/accelerator-type: L4
          rayStartParams:
            num-cpus: '3'
            num-gpus: '1'
            resources: '"{\"accelerator_type:L4\":1}"'
          template:
            metadata:
              labels:
                app.kubernetes.io/name: forebay
                app.kubernetes.io/part-of: forebay
              annotations:
                cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
                karpenter.sh/do-not-disrupt: 'true'
                forebay/scheduling: 16405acccf129c03
            spec:
              securityContext:
                runAsNonRoot: true
                runAsUser: 1000
                runAsGroup: 1000
                fsGroup: 1000
                seccompProfile:
                  type: RuntimeDefault
              terminationGracePeriodSeconds: 1260
              affinity:
                nodeAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    nodeSelectorTerms:
                      - matchExpressions:
                          - key: nvidia.com/gpu.product
                            operator: In
                            values:
                              - NVIDIA-L4
                          - key: cloud.google.com/gke-spot
                            operator: NotIn
                            values:
                              - 'true'
                          - key: eks.amazonaws.com/capacityType
                            operator: NotIn
                            values:
                              - SPOT
                          - key: karpenter.sh/capacity-type
                            operator: NotIn
                            values:
                              - spot
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: NotIn
                            values:
                              - spot
                      - matchExpressions:
                          - key: cloud.google.com/gke-accelerator
                            operator: In
                            values:
                              - nvidia-l4
                          - key: cloud.google.com/gke-spot
                            operator: NotIn
                            values:
                              - 'true'
                          - key: eks.amazonaws.com/capacityType
                            operator: NotIn
                            values:
                              - SPOT
                          - key: karpenter.sh/capacity-type
                            operator: NotIn
                            values:
                              - spot
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: NotIn
                            values:
                              - spot
                      - matchExpressions:
                          - key: karpenter.k8s.aws/instance-gpu-name
                            operator: In
                            values:
                              - l4
                          - key: cloud.google.com/gke-spot
                            operator: NotIn
                            values:
                              - 'true'
                          - key: eks.amazonaws.com/capacityType
                            operator: NotIn
                            values:
                              - SPOT
                          - key: karpenter.sh/capacity-type
                            operator: NotIn
                            values:
                              - spot
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: NotIn
                            values:
                              - spot
              tolerations:
                - effect: NoSchedule
                  key: nvidia.com/gpu
                  operator: Exists
              readinessGates:
                - conditionType: forebay/takes-clients
              containers:
                - name: ray
                  image: forebay:0.1.0
                  securityContext:
                    allowPrivilegeEscalation: false
                    capabilities:
                      drop:
                        - ALL
                  resources:
                    limits:
                      memory: 12Gi
                      nvidia.com/gpu: '1'
                    requests:
                      cpu: '3'
                      memory: 12Gi
                      nvidia.com/gpu: '1'
                  env:
                    - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
                      value: '1'
                    - name: RAY_SERVE_ENABLE_HA_PROXY
                      value: '1'
                    - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
                      value: '3600'
                    - name: RAY_SERVE_HAPROXY_MAXCONN
                      value: '20000'
                    - name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
                      value: |-
                        leastconn
                            timeout http-request 10s
                            option http-ignore-probes
                            no option splice-request
                            option srvtcpka
                            srvtcpka-idle 5s
                            srvtcpka-intvl 5s
                            default-server tcp-ut 20s
                    - name: RAY_SERVE_HAPROXY_HEALTH_CHECK_FALL
                      value: '24'
                    - name: RAY_SERVE_HAPROXY_TIMEOUT_CONNECT_S
                      value: '60'
                    - name: RAY_process_group_cleanup_enabled
                      value: 'true'
                    - name: RAY_worker_niceness
                      value: '0'
                    - name: RAY_USAGE_STATS_ENABLED
                      value: '0'
                    - name: VLLM_NO_USAGE_STATS
                      value: '1'
                    - name: HF_HOME
                      value: /cache/huggingface
                    - name: HF_TOKEN
                      valueFrom:
                        secretKeyRef:
                          key: hf-token
                          name: forebay
                          optional: true
                  volumeMounts:
                    - name: model-cache
                      mountPath: /cache
                    - name: shm
                      mountPath: /dev/shm
                  livenessProbe:
                    exec:
                      command:
                        - wget
                        - -q
                        - -T
                        - '5'
                        - -O
                        - /dev/null
                        - http://127.0.0.1:52365/api/local_raylet_healthz
                    initialDelaySeconds: 30
                    timeoutSeconds: 6
                    failureThreshold: 120
                    periodSeconds: 5
                  readinessProbe:
                    exec:
                      command:
                        - wget
                        - -q
                        - -T
                        - '5'
                        - -O
                        - /dev/null
                        - http://127.0.0.1:52365/api/local_raylet_healthz
                    initialDelaySeconds: 30
                    timeoutSeconds: 6
                    failureThreshold: 120
                    periodSeconds: 5
                  lifecycle:
                    preStop:
                      exec:
                        command:
                          - bash
                          - -c
                          - timeout 30 ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "The pod is terminating" --deadline-remaining-seconds 1200 && while wget -q -T 5 -O /dev/null http://127.0.0.1:52365/api/local_raylet_healthz; do sleep 2; done
              volumes:
                - name: model-cache
                  emptyDir: {}
                - name: shm
                  emptyDir:
                    medium: Memory
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/-
        value:
          groupName: t4
          replicas: 0
          minReplicas: 0
          maxReplicas: 1000
          labels:
            ray.io/accelerator-type: T4
          rayStartParams:
            num-cpus: '3'
            num-gpus: '1'
            resources: '"{\"accelerator_type:T4\":1}"'
          template:
            metadata:
              labels:
                app.kubernetes.io/name: forebay
                app.kubernetes.io/part-of: forebay
              annotations:
                cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
                karpenter.sh/do-not-disrupt: 'true'
                forebay/scheduling: 16405acccf129c03
            spec:
              securityContext:
                runAsNonRoot: true
                runAsUser: 1000
                runAsGroup: 1000
                fsGroup: 1000
                seccompProfile:
                  type: RuntimeDefault
              terminationGracePeriodSeconds: 1260
              affinity:
                nodeAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    nodeSelectorTerms:
                      - matchExpressions:
                          - key: nvidia.com/gpu.product
                            operator: In
                            values:
                              - Tesla-T4
                          - key: cloud.google.com/gke-spot
                            operator: NotIn
                            values:
                              - 'true'
                          - key: eks.amazonaws.com/capacityType
                            operator: NotIn
                            values:
                              - SPOT
                          - key: karpenter.sh/capacity-type
                            operator: NotIn
                            values:
                              - spot
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: NotIn
                            values:
                              - spot
                      - matchExpressions:
                          - key: cloud.google.com/gke-accelerator
                            operator: In
                            values:
                              - nvidia-tesla-t4
                          - key: cloud.google.com/gke-spot
                            operator: NotIn
                            values:
                              - 'true'
                          - key: eks.amazonaws.com/capacityType
                            operator: NotIn
                            values:
                              - SPOT
                          - key: karpenter.sh/capacity-type
                            operator: NotIn
                            values:
                              - spot
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: NotIn
                            values:
                              - spot
                      - matchExpressions:
                          - key: karpenter.k8s.aws/instance-gpu-name
                            operator: In
                            values:
                              - t4
                          - key: cloud.google.com/gke-spot
                            operator: NotIn
                            values:
                              - 'true'
                          - key: eks.amazonaws.com/capacityType
                            operator: NotIn
                            values:
                              - SPOT
                          - key: karpenter.sh/capacity-type
                            operator: NotIn
                            values:
                              - spot
                          - key: kubernetes.azure.com/scalesetpriority
                            operator: NotIn
                            values:
                              - spot
              tolerations:
                - effect: NoSchedule
                  key: nvidia.com/gpu
                  operator: Exists
              readinessGates:
                - conditionType: forebay/takes-clients
              containers:
                - name: ray
                  image: forebay:0.1.0
                  securityContext:
                    allowPrivilegeEscalation: false
                    capabilities:
                      drop:
                        - ALL
                  resources:
                    limits:
                      memory: 12Gi
                      nvidia.com/gpu: '1'
                    requests:
                      cpu: '3'
                      memory: 12Gi
                      nvidia.com/gpu: '1'
                  env:
                    - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
                      value: '1'
                    - name: RAY_SERVE_ENABLE_HA_PROXY
                      value: '1'
                    - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
                      value: '3600'
                    - name: RAY_SERVE_HAPROXY_MAXCONN
                      value: '20000'
                    - name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
                      value: |-
                        leastconn
                            timeout http-request 10s
                            option http-ignore-probes
                            no option splice-request
                            option srvtcpka
                            srvtcpka-idle 5s
                            srvtcpka-intvl 5s
                            default-server tcp-ut 20s
                    - name: RAY_SERVE_HAPROXY_HEALTH_CHECK_FALL
                      value: '24'
                    - name: RAY_SERVE_HAPROXY_TIMEOUT_CONNECT_S
                      value: '60'
                    - name: RAY_process_group_cleanup_enabled
                      value: 'true'
                    - name: RAY_worker_niceness
                      value: '0'
                    - name: RAY_USAGE_STATS_ENABLED
                      value: '0'
                    - name: VLLM_NO_USAGE_STATS
                      value: '1'
                    - name: HF_HOME
                      value: /cache/huggingface
                    - name: HF_TOKEN
                      valueFrom:
                        secretKeyRef:
                          key: hf-token
                          name: forebay
                          optional: true
                  volumeMounts:
                    - name: model-cache
                      mountPath: /cache
                    - name: shm
                      mountPath: /dev/shm
                  livenessProbe:
                    exec:
                      command:
                        - wget
                        - -q
                        - -T
                        - '5'
                        - -O
                        - /dev/null
                        - http://127.0.0.1:52365/api/local_raylet_healthz
                    initialDelaySeconds: 30
                    timeoutSeconds: 6
                    failureThreshold: 120
                    periodSeconds: 5
                  readinessProbe:
                    exec:
                      command:
                        - wget
                        - -q
                        - -T
                        - '5'
                        - -O
                        - /dev/null
                        - http://127.0.0.1:52365/api/local_raylet_healthz
                    initialDelaySeconds: 30
                    timeoutSeconds: 6
                    failureThreshold: 120
                    periodSeconds: 5
                  lifecycle:
                    preStop:
                      exec:
                        command:
                          - bash
                          - -c
                          - timeout 30 ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "The pod is terminating" --deadline-remaining-seconds 1200 && while wget -q -T 5 -O /dev/null http://127.0.0.1:52365/api/local_raylet_healthz; do sleep 2; done
              volumes:
                - name: model-cache
                  emptyDir: {}
                - name: shm
                  emptyDir:
                    medium: Memory
