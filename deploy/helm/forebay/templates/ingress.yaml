{{- define "forebay.ingressAnnotations" -}}
nginx.ingress.kubernetes.io/proxy-buffering: "off"
nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
nginx.ingress.kubernetes.io/proxy-body-size: 201m # jobs.file_bytes; Forebay holds other bodies to limits.body_bytes
# A reply that is not streamed is silent until it is whole, and may wait for a cold start.
nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
{{- end }}
{{- with .Values.ingress }}
{{- if .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name }}
  annotations: {{- merge (deepCopy .annotations) (include "forebay.ingressAnnotations" . | fromYaml) | toYaml | nindent 4 }}
spec:
  ingressClassName: {{ quote .className }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $.Release.Name }}-serve-svc
                port: {number: 8000}
{{- end }}
{{- end }}
