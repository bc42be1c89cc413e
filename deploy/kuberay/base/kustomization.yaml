# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ingress.yaml
  - networkpolicy.yaml
  - poddisruptionbudget.yaml
  - rayservice.yaml
