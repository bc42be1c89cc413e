{{- /* Ray's head stops if its Redis fills, so the store has another. */}}
{{- $head := dict "name" "ray-redis" "memory" "1Gi" "storage" "4Gi" }}
{{- $store := dict "name" "redis" "memory" "2Gi" "storage" "8Gi" "maxmemory" "1gb" }}
{{- if .Values.redis.enabled }}
{{- range ternary (list $head) (list $store $head) .Values.redis.external }}
{{- $name := printf "%s-%s" $.Release.Name .name }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      {{- with pick $.Values.pods "tolerations" "nodeSelector" "priorityClassName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: redis
          image: {{ quote $.Values.redis.image }}
          # A write is on disk before it is acknowledged, and nothing is evicted.
          args:
            - --requirepass
            - $(REDISCLI_AUTH)
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            {{- with .maxmemory }}
            - --maxmemory
            - {{ . }}
            {{- end }}
            - --maxmemory-policy
            - noeviction
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ include "forebay.secret" $ }}, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          securityContext: {{- include "forebay.containerSecurity" . | nindent 12 }}
          resources:
            requests: {cpu: 250m, memory: {{ .memory }}}
            limits: {memory: {{ .memory }}}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .storage }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: redis, port: 6379}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: {{ quote $.Release.Name }}}
        {{- if eq .name "redis" }}
        # During an upgrade, the old cluster's pods may have only this label.
        - podSelector:
            matchLabels: {app.kubernetes.io/name: {{ quote $.Release.Name }}}
        {{- end }}
      ports:
        - port: 6379
{{- end }}
{{- end }}
{{- end }}
