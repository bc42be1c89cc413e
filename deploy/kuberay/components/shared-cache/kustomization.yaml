# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - persistentvolumeclaim.yaml
patches:
  - target:
      kind: RayService
      name: forebay
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/0
        value:
          name: model-cache
          persistentVolumeClaim:
            claimName: forebay-model-cache
