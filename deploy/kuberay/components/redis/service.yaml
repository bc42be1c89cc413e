# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: v1
kind: Service
metadata:
  name: forebay-redis
spec:
  selector:
    app.kubernetes.io/name: forebay-redis
  ports:
  - name: redis
    port: 6379
---
apiVersion: v1
kind: Service
metadata:
  name: forebay-ray-redis
spec:
  selector:
    app.kubernetes.io/name: forebay-ray-redis
  ports:
  - name: redis
    port: 6379
