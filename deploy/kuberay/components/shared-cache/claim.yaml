apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: forebay-model-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
