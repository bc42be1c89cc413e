apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: forebay-ray-redis
spec:
  serviceName: forebay-ray-redis
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: forebay-ray-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: forebay-ray-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.2.7
          # Ray's head stops if this Redis fills, so nothing else is stored here.
          args:
            - --requirepass
            - $(REDISCLI_AUTH)
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --maxmemory-policy
            - noeviction
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: forebay, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: forebay-ray-redis
spec:
  selector: {app.kubernetes.io/name: forebay-ray-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: forebay-ray-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: forebay-ray-redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: forebay}
      ports:
        - port: 6379
