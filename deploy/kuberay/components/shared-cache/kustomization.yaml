# One model cache for all GPU pods, so that a new pod downloads nothing. It needs ReadWriteMany storage.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: test
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/0/name
        value: model-cache
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/0
        value:
          name: model-cache
          persistentVolumeClaim: {claimName: forebay-model-cache}
