# One Redis for stored work, and one for recovering the head. The overlays in with-redis/ add them.
# It needs `redis-password` in the Secret `forebay`, in characters that a URL can carry.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - redis.yaml
  - ray-redis.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: forebay-ray-redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: forebay, key: redis-password}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value:
          name: FOREBAY_REDIS_PASSWORD
          valueFrom:
            secretKeyRef: {name: forebay, key: redis-password}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value:
          name: FOREBAY_REDIS_URL
          value: redis://:$(FOREBAY_REDIS_PASSWORD)@forebay-redis:6379/1
