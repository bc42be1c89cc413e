# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: forebay-redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: forebay-redis
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/part-of: forebay
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: forebay
    ports:
    - port: 6379
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: forebay-ray-redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: forebay-ray-redis
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/part-of: forebay
    ports:
    - port: 6379
