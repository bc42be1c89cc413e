# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: forebay-redis
spec:
  serviceName: forebay-redis
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: forebay-redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: forebay-redis
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: redis
        image: redis:7.2.7
        args:
        - --requirepass
        - $(REDISCLI_AUTH)
        - --appendonly
        - 'yes'
        - --appendfsync
        - always
        - --maxmemory
        - 1gb
        - --maxmemory-policy
        - noeviction
        env:
        - name: REDISCLI_AUTH
          valueFrom:
            secretKeyRef:
              name: forebay
              key: redis-password
        ports:
        - name: redis
          containerPort: 6379
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        resources:
          requests:
            cpu: 250m
            memory: 2Gi
          limits:
            memory: 2Gi
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - redis-cli ping | grep -q PONG
        volumeMounts:
        - name: data
          mountPath: /data
  volumeClaimTemplates:
  - metadata:
      name: data
    spec:
      accessModes:
      - ReadWriteOnce
      resources:
        requests:
          storage: 8Gi
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: forebay-ray-redis
spec:
  serviceName: forebay-ray-redis
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: forebay-ray-redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: forebay-ray-redis
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: redis
        image: redis:7.2.7
        args:
        - --requirepass
        - $(REDISCLI_AUTH)
        - --appendonly
        - 'yes'
        - --appendfsync
        - always
        - --maxmemory-policy
        - noeviction
        env:
        - name: REDISCLI_AUTH
          valueFrom:
            secretKeyRef:
              name: forebay
              key: redis-password
        ports:
        - name: redis
          containerPort: 6379
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        resources:
          requests:
            cpu: 250m
            memory: 1Gi
          limits:
            memory: 1Gi
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - redis-cli ping | grep -q PONG
        volumeMounts:
        - name: data
          mountPath: /data
  volumeClaimTemplates:
  - metadata:
      name: data
    spec:
      accessModes:
      - ReadWriteOnce
      resources:
        requests:
          storage: 4Gi
