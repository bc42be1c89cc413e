# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: forebay
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: forebay
        import_path: serve_app:build
        args:
          jobs:
            store: "off"
          models:
          - context_tokens: 8192
            model: Qwen/Qwen3-4B-Instruct-2507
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
  excludeHeadPodFromServeSvc: true
  rayClusterDeletionDelaySeconds: 660
  serveService:
    metadata:
      name: forebay-serve-svc
      labels:
        app.kubernetes.io/name: forebay
        app.kubernetes.io/component: serve
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
    headGroupSpec:
      rayStartParams:
        num-cpus: '0'
        num-gpus: '0'
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: forebay
          annotations: &id001
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
            karpenter.sh/do-not-disrupt: 'true'
            forebay/scheduling: bb5bb1b3a77487ee
        spec:
          securityContext: &id002
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile:
              type: RuntimeDefault
          terminationGracePeriodSeconds: 1260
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
                memory: 8Gi
              requests:
                cpu: '2'
                memory: 8Gi
            env: &id003
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '3600'
            - name: RAY_SERVE_HAPROXY_MAXCONN
              value: '20000'
            - &id006
              name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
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
            - &id007
              name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  key: hf-token
                  name: forebay
                  optional: true
            - name: FOREBAY_API_KEYS_FILE
              value: /etc/forebay/api-keys
            - name: FOREBAY_GATEWAY_PODS
              value: '1'
            - name: FOREBAY_SERVICE_URL
              value: http://forebay-serve-svc:8000
            ports:
            - name: gcs-server
              containerPort: 6379
            - name: dashboard
              containerPort: 8265
            - name: serve
              containerPort: 8000
            volumeMounts: &id004
            - name: model-cache
              mountPath: /cache
            - name: shm
              mountPath: /dev/shm
            - name: api-keys
              mountPath: /etc/forebay
              readOnly: true
          volumes: &id005
          - name: model-cache
            emptyDir: {}
          - name: shm
            emptyDir:
              medium: Memory
              sizeLimit: 4Gi
          - name: api-keys
            secret:
              secretName: forebay
              items:
              - key: api-keys
                path: api-keys
    workerGroupSpecs:
    - groupName: gateway
      replicas: 2
      minReplicas: 2
      maxReplicas: 1000
      rayStartParams:
        num-cpus: '0'
        num-gpus: '0'
        resources: '"{\"gateway\": 1}"'
      template:
        metadata:
          labels:
            app.kubernetes.io/name: forebay
            app.kubernetes.io/part-of: forebay
          annotations: *id001
        spec:
          securityContext: *id002
          terminationGracePeriodSeconds: 1260
          topologySpreadConstraints:
          - maxSkew: 1
            topologyKey: kubernetes.io/hostname
            whenUnsatisfiable: ScheduleAnyway
            labelSelector:
              matchLabels:
                app.kubernetes.io/part-of: forebay
                ray.io/group: gateway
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
                memory: 4Gi
              requests:
                cpu: '2'
                memory: 4Gi
            env: *id003
            ports:
            - name: serve
              containerPort: 8000
            volumeMounts: *id004
            livenessProbe: &id008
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
              httpGet:
                path: /-/healthz
                port: serve
              timeoutSeconds: 3
              failureThreshold: 2
              periodSeconds: 5
            lifecycle: &id009
              preStop:
                exec:
                  command:
                  - bash
                  - -c
                  - timeout 30 ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message "The pod is terminating" --deadline-remaining-seconds 1200 && while wget -q -T 5 -O /dev/null http://127.0.0.1:52365/api/local_raylet_healthz; do sleep 2; done
          volumes: *id005
    - groupName: gpu
      replicas: 1
      minReplicas: 0
      maxReplicas: 1000
      rayStartParams:
        num-cpus: '3'
        num-gpus: '1'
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
          securityContext: *id002
          terminationGracePeriodSeconds: 1260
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
            - *id006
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
            - *id007
            volumeMounts:
            - name: model-cache
              mountPath: /cache
            - name: shm
              mountPath: /dev/shm
            livenessProbe: *id008
            readinessProbe: *id008
            lifecycle: *id009
          volumes:
          - name: model-cache
            emptyDir: {}
          - name: shm
            emptyDir:
              medium: Memory
