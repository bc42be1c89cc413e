{{- if not (regexMatch "^[a-z][a-z0-9-]{0,40}$" .Release.Name) }}
{{- fail "The release names Services, so its name needs a letter first, no dot, and at most 41 characters." }}
{{- end }}
{{- $groups := (include "forebay.groups" . | fromYaml).groups }}
{{- /* Spot nodes need not have a taint, and a gateway's streams would be lost with one. */}}
{{- $steady := dict }}
{{- if (first $groups).market }}
  {{- $_ := set $steady "affinity" (include "forebay.affinity" (dict "name" "" "type" dict "market" "on-demand" "spotLabels" .Values.spotLabels) | fromYaml) }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name }}
spec:
  serveConfigV2: | {{- include "forebay.serveConfig" . | nindent 4 }}
  excludeHeadPodFromServeSvc: true
  # After an upgrade the old cluster takes no new request, and lives until its streams have ended.
  rayClusterDeletionDelaySeconds: 660
  serveService:
    metadata:
      name: {{ .Release.Name }}-serve-svc
      labels:
        app.kubernetes.io/name: forebay
        app.kubernetes.io/component: serve
  rayClusterConfig:
    rayVersion: {{ .Chart.Annotations.rayVersion }}
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: {{- include "forebay.containerSecurity" . | nindent 8 }}
    {{- if .Values.redis.enabled }}
    gcsFaultToleranceOptions:
      redisAddress: {{ .Release.Name }}-ray-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: {{ include "forebay.secret" . }}, key: redis-password}
    {{- end }}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template: {{- include "forebay.pod" (dict "root" . "role" "head" "own" (deepCopy $steady) "given" .Values.head) | nindent 8 }}
    workerGroupSpecs:
      # Pods follow the Serve config. KubeRay ignores a later change to these bounds, so they never change.
      - groupName: gateway
        replicas: 2
        minReplicas: 2
        maxReplicas: 1000
        rayStartParams:
          num-cpus: "0"
          num-gpus: "0"
          resources: '"{\"gateway\": 1}"' # one gateway a pod, and nothing else
        template: {{- include "forebay.pod" (dict "root" . "role" "gateway" "own" (deepCopy $steady) "given" .Values.gateways) | nindent 10 }}
      {{- range $groups }}
      - {{ include "forebay.workerGroup" (dict "root" $ "group" .) | indent 8 | trim }}
      {{- end }}
