# For the Prometheus Operator. It needs `metrics-key`, the secret of an operator's API key, in the Secret `forebay`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - servicemonitor.yaml
  - prometheusrule.yaml
