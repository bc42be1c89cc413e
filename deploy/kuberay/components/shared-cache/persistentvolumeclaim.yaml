# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: forebay-model-cache
spec:
  accessModes:
  - ReadWriteMany
  resources:
    requests:
      storage: 200Gi
