# A RayCluster has no scale for a budget to read, so these are counts. Worker pods have none: they are never
# Ready, so a budget would block every drain, and an evicted one serves on until it has been replaced.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-gateway
spec:
  minAvailable: {{ sub .Values.gateways.min_replicas 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/part-of: {{ quote .Release.Name }}, ray.io/group: gateway}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-head
spec:
  # Without Redis, the whole cluster ends with its head.
  minAvailable: {{ ternary 0 1 .Values.redis.enabled }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/part-of: {{ quote .Release.Name }}, ray.io/node-type: head}
