# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - prometheusrule.yaml
  - servicemonitor.yaml
