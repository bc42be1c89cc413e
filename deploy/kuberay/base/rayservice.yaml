# Made from serve_app/cli/plan/rayservice.yaml by `python -m deploy.generate`. Edit that file.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: forebay
spec:
  serveConfigV2: "" # set for each GPU type
  excludeHeadPodFromServeSvc: true
  # After an upgrade the old cluster takes no new request, and lives until its streams have ended.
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
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        metadata:
          # KubeRay's head Service selects its own value of app.kubernetes.io/name, so that stays unset.
          labels:
            app.kubernetes.io/part-of: forebay
          annotations: &pod-annotations
            # Ray's autoscaler retires these pods, after moving their work.
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile:
              type: RuntimeDefault
          terminationGracePeriodSeconds: 660
          containers:
            - name: ray
              image: &image forebay:0.1.0
              securityContext: *container-security
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env: &env
                # Fast mode, which a Serve config cannot turn on.
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # HAProxy reloads when replicas change, and would cut older streams after 120 s.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
                # Above a gateway's queue and its running streams.
                - {name: RAY_SERVE_HAPROXY_MAXCONN, value: "20000"}
                # Ray writes this into HAProxy's defaults. It times out a silent client, and sees one hang up.
                - name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
                  value: "leastconn\n    timeout http-request 10s\n    option http-ignore-probes\n    no option splice-request\n    option srvtcpka\n    srvtcpka-idle 5s\n    srvtcpka-intvl 5s\n    default-server tcp-ut 20s"
                # A gateway that is slow during a flood must not be taken for dead.
                - {name: RAY_SERVE_HAPROXY_HEALTH_CHECK_FALL, value: "24"}
                - {name: RAY_SERVE_HAPROXY_TIMEOUT_CONNECT_S, value: "60"}
                # No engine process outlives its replica and keeps the GPU.
                - {name: RAY_process_group_cleanup_enabled, value: "true"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: VLLM_NO_USAGE_STATS, value: "1"}
                - {name: HF_HOME, value: /cache/huggingface}
                - {name: FOREBAY_API_KEYS_FILE, value: /etc/forebay/api-keys}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: forebay, key: hf-token, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts: &cpu-mounts
                - {name: model-cache, mountPath: /cache}
                - {name: shm, mountPath: /dev/shm}
                - {name: api-keys, mountPath: /etc/forebay, readOnly: true}
              # KubeRay adds the head's probes, which check the raylet and the GCS.
          volumes: &cpu-volumes
            - {name: model-cache, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
            - name: api-keys
              secret:
                secretName: forebay
                items:
                  - {key: api-keys, path: api-keys}
    workerGroupSpecs:
      - groupName: gateway
        replicas: 2
        minReplicas: 2
        # Pods follow the Serve config. KubeRay ignores a later change to this bound, so it is out of reach.
        maxReplicas: &no-bound 1000
        rayStartParams:
          num-cpus: "2"
          num-gpus: "0"
          resources: '"{\"gateway\": 1}"' # one gateway a pod, and none elsewhere
        template:
          metadata: &pod-metadata
            labels:
              app.kubernetes.io/name: forebay
              app.kubernetes.io/part-of: forebay
            annotations: *pod-annotations
          spec:
            securityContext: *pod-security
            terminationGracePeriodSeconds: 660 # a gateway drains for up to 600 s
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: forebay, ray.io/group: gateway}
            containers:
              - name: ray
                image: *image
                securityContext: *container-security
                ports:
                  - {name: serve, containerPort: 8000}
                env: *env
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {memory: 4Gi}
                volumeMounts: *cpu-mounts
                livenessProbe: &raylet-probe
                  exec:
                    command: [wget, -q, -T, "5", -O, /dev/null, "http://127.0.0.1:52365/api/local_raylet_healthz"]
                  initialDelaySeconds: 30
                  periodSeconds: 5
                  timeoutSeconds: 6
                  failureThreshold: 120 # long enough for a lost head to come back
                # The proxy's health, not /health: a gateway holds requests while a model restarts.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 3
                  failureThreshold: 2
                # Serve moves the replicas off a draining node. Its raylet then exits, ending the wait.
                lifecycle: &drain
                  preStop:
                    exec:
                      command:
                        - bash
                        - -c
                        - >-
                          timeout 30 ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION
                          --reason-message "The pod is terminating" --deadline-remaining-seconds 620
                          && while wget -q -T 5 -O /dev/null http://127.0.0.1:52365/api/local_raylet_healthz;
                          do sleep 2; done
            volumes: *cpu-volumes
      # This group's name, first size and pods are set for each GPU type.
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: *no-bound
        rayStartParams: {}
        template:
          metadata: *pod-metadata
          spec:
            securityContext: *pod-security
            terminationGracePeriodSeconds: 660
            # Nothing sets this condition, which keeps GPU pods out of the Service. Each runs a
            # proxy too, and a client connected through it would lose its stream with the node.
            readinessGates:
              - conditionType: forebay/takes-clients
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                securityContext: *container-security
                env: *env
                resources: {}
                volumeMounts:
                  - {name: model-cache, mountPath: /cache}
                  - {name: shm, mountPath: /dev/shm}
                livenessProbe: *raylet-probe
                readinessProbe: *raylet-probe
                lifecycle: *drain
            volumes:
              - {name: model-cache, emptyDir: {}}
              - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
