{{- if .Values.cache.shared }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-model-cache
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.size }}}
{{- end }}
