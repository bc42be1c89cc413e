{{- $name := include "forebay.secret" . }}
{{- if and .Values.secret.create (not (lookup "v1" "Secret" .Release.Namespace $name)) }}
{{- $operator := randAlphaNum 48 }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  annotations:
    # A hook is no part of the release, so no upgrade, rollback or uninstall changes a key.
    helm.sh/hook: pre-install
    helm.sh/hook-delete-policy: hook-failed
stringData:
  api-keys: operator:{{ $operator }}
  metrics-key: {{ quote $operator }}
  redis-password: {{ randAlphaNum 48 | quote }}
{{- end }}
