# Each entry takes a model's settings and its scaling settings (docs/configuration.md).
# The worker groups follow from `gpu`, `gpus_per_replica` and `spot`.
models:
  - model: Qwen/Qwen3-4B-Instruct-2507
    context_tokens: 8192
    min_replicas: 1
    max_replicas: 4
# The rest of the config's `args`, such as `jobs`.
args: {}
# The live settings, such as `shares` and `limits`.
user_config: {}

image:
  repository: forebay
  tag: "" # by default, the chart's appVersion
  pullSecrets: []

secret:
  name: "" # by default, the release's
  # Make it at install if it is missing, with a random operator's key and Redis password.
  # Turn this off where `helm template` does the rendering, as under Argo CD: each render would make new ones.
  create: true

redis:
  # One Redis for keys, usage and stored work, and one from which Ray's head recovers.
  enabled: true
  # Keep the store in the Redis at the Secret's `redis-url`.
  external: false
  image: redis:7.2.7
  storageClass: ""

# Where GPU pods keep weights and compiled kernels. By default they last as long as the pod.
cache:
  hostPath: "" # a folder on each node that user 1000 owns; the `restricted` security standard forbids it
  shared: false # one ReadWriteMany volume
  size: 200Gi
  storageClass: ""

ingress:
  host: "" # with none, there is no Ingress
  className: nginx
  tlsSecret: forebay-tls
  annotations: {}

networkPolicy:
  enabled: true
  # These may call port 8000, as may those labelled forebay/client=true.
  clientNamespaces: [ingress-nginx, monitoring]

# A ServiceMonitor and alert rules. It needs `metrics-key`, an operator's secret, in the Secret.
monitoring:
  enabled: false
  labels: {}

# For every pod. `head`, `gateways`, `workers` and each of `workerGroups` take the same keys, and win.
pods:
  env: {} # NAME: text, or NAME: {secretKeyRef: ...}
  labels: {}
  annotations: {}
  # Also: resources, tolerations, nodeSelector, affinity, volumes, volumeMounts, envFrom, serviceAccountName,
  # priorityClassName and runtimeClassName.
  drainWaitSeconds: 600 # how long an evicted pod waits for its replacement, before 660 s for its streams
  spotNoticeSeconds: 10 # the deadline that a spot pod's stop hook gives Ray; keep it 5 s below the cloud's notice
head:
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}
gateways:
  min_replicas: 2
  max_replicas: 4
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 4Gi}
workers: {}
# By the group's name: `l4`, `h100-x8`, `l4-spot`, `gpu` for any type, or `cpu`. A group also takes:
#   maxPods: 2        all its models share this many pods
#   largerGpu: true   only the type's larger size, such as the 80 GB A100
workerGroups: {}

# A node with any one of these labels is a spot node. Spot pods also tolerate a taint of the same name and value.
spotLabels:
  cloud.google.com/gke-spot: "true"
  eks.amazonaws.com/capacityType: SPOT
  karpenter.sh/capacity-type: spot
  kubernetes.azure.com/scalesetpriority: spot

# What a pod takes for each GPU, and the type's names in the usual node labels. `sleepGi` is added where
# several models share a group and one may rest. `larger` marks the names of the type's larger size.
gpuTypes:
  cpu: {cpus: 4, memoryGi: 12, sleepGi: 0}
  gpu: {cpus: 3, memoryGi: 12, sleepGi: 14}
  t4: {cpus: 3, memoryGi: 12, sleepGi: 14, nvidia: [Tesla-T4], gke: [nvidia-tesla-t4]}
  l4: {cpus: 3, memoryGi: 12, sleepGi: 14, nvidia: [NVIDIA-L4], gke: [nvidia-l4]}
  a10g: {cpus: 3, memoryGi: 12, sleepGi: 14, nvidia: [NVIDIA-A10G]}
  l40s: {cpus: 3, memoryGi: 24, sleepGi: 28, nvidia: [NVIDIA-L40S]}
  a100:
    cpus: 8
    memoryGi: 48
    sleepGi: 24
    nvidia: [NVIDIA-A100-SXM4-40GB, NVIDIA-A100-PCIE-40GB, NVIDIA-A100-SXM4-80GB, NVIDIA-A100-80GB-PCIe]
    gke: [nvidia-tesla-a100, nvidia-a100-80gb]
    larger: "80"
  h100:
    cpus: 8
    memoryGi: 64
    sleepGi: 96
    nvidia: [NVIDIA-H100-80GB-HBM3, NVIDIA-H100-PCIe, NVIDIA-H100-NVL]
    gke: [nvidia-h100-80gb, nvidia-h100-mega-80gb]
    larger: NVL
  h200: {cpus: 8, memoryGi: 96, sleepGi: 96, nvidia: [NVIDIA-H200, NVIDIA-H200-NVL], gke: [nvidia-h200-141gb]}
