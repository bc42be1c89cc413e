# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: forebay
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: forebay
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/part-of: forebay
  - from:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/name: kuberay-operator
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator
    ports:
    - port: 8265
    - port: 8000
  - from:
    - namespaceSelector:
        matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values:
          - ingress-nginx
          - monitoring
    - namespaceSelector:
        matchLabels:
          forebay/client: 'true'
    ports:
    - port: 8000
