{{- if .Values.networkPolicy.enabled }}
# Ray, HAProxy and the gateways' links listen on many ports, some chosen at start. Only 8000 is for clients.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: {{ quote .Release.Name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: {{ quote .Release.Name }}}
    # The operator deploys through the dashboard, with the cluster's token, and checks the proxy.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
        - port: 8000
    - from:
        {{- with .Values.networkPolicy.clientNamespaces }}
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
        {{- end }}
        - namespaceSelector:
            matchLabels: {forebay/client: "true"}
      ports:
        - port: 8000
{{- end }}
