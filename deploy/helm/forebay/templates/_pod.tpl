{{/*
A Ray pod's template. Takes `root`, a `role` (head, gateway or worker), its `gpus`, whether it is `spot`,
and two sets of the keys of `pods`: the chart's `own`, and those `given` for this group.
*/}}
{{- define "forebay.pod" }}
{{- $values := .root.Values }}
{{- $name := .root.Release.Name }}
{{- $pod := mergeOverwrite (.own | default dict) (deepCopy $values.pods) (deepCopy .given) }}
{{- $tolerations := $pod.tolerations | default list }}
{{- if .gpus }}
  {{- $tolerations = prepend $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- /* Serve stops a gateway this long before its node's deadline. A host's workers serve until they are replaced. */}}
{{- $drain := 600 }}
{{- $deadline := add $pod.drainWaitSeconds $drain }}
{{- $stays := dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" "karpenter.sh/do-not-disrupt" "true" }}
{{- $grace := add $deadline 60 }}
{{- if .spot }}
  {{- /* The cloud does not wait, and Karpenter would not pass its notice on to a pod that must not be disrupted. */}}
  {{- $deadline = int $pod.spotNoticeSeconds }}
  {{- $_ := unset $stays "karpenter.sh/do-not-disrupt" }}
  {{- range $key, $value := $values.spotLabels }}
    {{- $tolerations = append $tolerations (dict "key" $key "value" $value "effect" "NoSchedule") }}
  {{- end }}
{{- end }}
{{- $raylet := "http://127.0.0.1:52365/api/local_raylet_healthz" -}}
metadata:
  labels:
    {{- /* KubeRay's head Service selects its own value of this label. */}}
    {{- if ne .role "head" }}
    app.kubernetes.io/name: forebay
    {{- end }}
    app.kubernetes.io/part-of: {{ quote $name }}
    {{- with $pod.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    # Ray's autoscaler retires these pods, after moving their work.
    {{- $stays | merge (deepCopy ($pod.annotations | default dict)) | toYaml | nindent 4 }}
    # KubeRay overlooks a change to tolerations or to a group's bound, but not one to this.
    forebay/scheduling: {{ list $tolerations $pod.maxPods | toJson | sha256sum | trunc 16 | quote }}
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  terminationGracePeriodSeconds: {{ $grace }}
  {{- with pick $pod "affinity" "nodeSelector" "serviceAccountName" "priorityClassName" "runtimeClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- with $tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- if eq .role "gateway" }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {app.kubernetes.io/part-of: {{ quote $name }}, ray.io/group: gateway}
  {{- else if eq .role "worker" }}
  # Nothing sets this condition, which keeps the pod out of the Service. It runs a proxy too, and a
  # client connected through it would lose its stream with the node.
  readinessGates:
    - conditionType: forebay/takes-clients
  {{- end }}
  containers:
    - name: ray
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
      securityContext: {{- include "forebay.containerSecurity" . | nindent 8 }}
      {{- pick $pod "resources" "envFrom" | toYaml | nindent 6 }}
      env: {{- include "forebay.env" (dict "root" .root "role" .role "given" $pod.env) | nindent 8 }}
      {{- if ne .role "worker" }}
      ports:
        {{- if eq .role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
        - {name: serve, containerPort: 8000}
      {{- end }}
      volumeMounts:
        - {name: model-cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
        {{- if ne .role "worker" }}
        - {name: api-keys, mountPath: /etc/forebay, readOnly: true}
        {{- end }}
        {{- with $pod.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- /* KubeRay adds the head's probes, which check the raylet and the GCS. */}}
      {{- if ne .role "head" }}
      {{- range $probe := list "livenessProbe" "readinessProbe" }}
      {{ $probe }}:
        {{- if and (eq $probe "readinessProbe") (eq $.role "gateway") }}
        # The proxy's health, not /health: a gateway holds requests while a model restarts.
        httpGet: {path: /-/healthz, port: serve}
        timeoutSeconds: 3
        failureThreshold: 2
        {{- else }}
        exec:
          command: [wget, -q, -T, "5", -O, /dev/null, {{ quote $raylet }}]
        initialDelaySeconds: 30
        timeoutSeconds: 6
        failureThreshold: 120 # long enough for a lost head to come back
        {{- end }}
        periodSeconds: 5
      {{- end }}
      # Serve replaces the replicas of a draining node, and then stops them. Its raylet exits, ending the wait.
      lifecycle:
        preStop:
          exec:
            command:
              - bash
              - -c
              - >-
                timeout 30 ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION
                --reason-message "The pod is terminating" --deadline-remaining-seconds {{ $deadline }}
                && while wget -q -T 5 -O /dev/null {{ $raylet }}; do sleep 2; done
      {{- end }}
  volumes:
    - name: model-cache
      {{- if and (eq .role "worker") $values.cache.shared $values.cache.hostPath }}
      {{- fail "cache: set `shared` or `hostPath`, not both." }}
      {{- else if and (eq .role "worker") $values.cache.shared }}
      persistentVolumeClaim: {claimName: {{ $name }}-model-cache}
      {{- else if and (eq .role "worker") $values.cache.hostPath }}
      hostPath: {path: {{ quote $values.cache.hostPath }}, type: Directory}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- /* A worker's holds `host_cache_gib` too, so only the pod's memory limits it. */}}
    - {name: shm, emptyDir: {medium: Memory{{ if ne .role "worker" }}, sizeLimit: 4Gi{{ end }}}}
    {{- if ne .role "worker" }}
    - name: api-keys
      secret:
        secretName: {{ include "forebay.secret" .root }}
        items:
          - {key: api-keys, path: api-keys}
    {{- end }}
    {{- with $pod.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "forebay.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
{{- end }}
