{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {ray.io/originated-from-cr-name: {{ quote .Release.Name }}, app.kubernetes.io/component: serve}
  endpoints:
    - port: serve
      interval: 15s
      authorization:
        credentials: {name: {{ include "forebay.secret" . }}, key: metrics-key}
      # Every gateway reports the whole cluster. These rules make the pods' targets identical,
      # and Prometheus scrapes identical targets once, here through the Service.
      relabelings:
        - sourceLabels: [__meta_kubernetes_service_name, __meta_kubernetes_namespace]
          regex: (.+);(.+)
          replacement: $1.$2.svc:8000
          targetLabel: __address__
        - action: labeldrop
          regex: pod|container|node
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
