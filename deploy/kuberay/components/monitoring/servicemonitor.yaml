# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: forebay
  labels: {}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      ray.io/originated-from-cr-name: forebay
      app.kubernetes.io/component: serve
  endpoints:
  - port: serve
    interval: 15s
    authorization:
      credentials:
        name: forebay
        key: metrics-key
    relabelings:
    - sourceLabels:
      - __meta_kubernetes_service_name
      - __meta_kubernetes_namespace
      regex: (.+);(.+)
      replacement: $1.$2.svc:8000
      targetLabel: __address__
    - action: labeldrop
      regex: pod|container|node
