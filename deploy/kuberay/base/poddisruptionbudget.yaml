# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: forebay-gateway
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: forebay
      ray.io/group: gateway
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: forebay-head
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: forebay
      ray.io/node-type: head
