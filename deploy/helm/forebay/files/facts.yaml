# Made by `python -m deploy.generate` from serve_app/. Edit that.
scalingKeys:
  - min_replicas
  - max_replicas
  - min_on_demand
  - target_queue_depth
  - reserve
  - idle_s
  - first_token_s
  - miss_share
gpuTypes:
  - T4
  - L4
  - A10G
  - L40S
  - A100
  - H100
  - H200
nodeGpus: 8
gpuEngines:
  - vllm
haproxyBalance: |-
  leastconn
      timeout http-request 10s
      option http-ignore-probes
      no option splice-request
      option srvtcpka
      srvtcpka-idle 5s
      srvtcpka-intvl 5s
      default-server tcp-ut 20s
