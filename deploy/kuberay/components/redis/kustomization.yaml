# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - networkpolicy.yaml
  - service.yaml
  - statefulset.yaml
patches:
  - target:
      kind: PodDisruptionBudget
      name: forebay-head
    patch: |
      - op: replace
        path: /spec/minAvailable
        value: 0
  - target:
      kind: RayService
      name: forebay
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: forebay-ray-redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef:
                name: forebay
                key: redis-password
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value:
          name: FOREBAY_STORE
          value: redis
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value:
          name: FOREBAY_REDIS_PASSWORD
          valueFrom:
            secretKeyRef:
              key: redis-password
              name: forebay
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value:
          name: FOREBAY_REDIS_URL
          value: redis://:$(FOREBAY_REDIS_PASSWORD)@forebay-redis:6379/1
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value:
          name: FOREBAY_STORE
          value: redis
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value:
          name: FOREBAY_REDIS_PASSWORD
          valueFrom:
            secretKeyRef:
              key: redis-password
              name: forebay
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value:
          name: FOREBAY_REDIS_URL
          value: redis://:$(FOREBAY_REDIS_PASSWORD)@forebay-redis:6379/1
