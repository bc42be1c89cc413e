{{- define "forebay.secret" }}{{ .Values.secret.name | default .Release.Name }}{{ end }}

{{/* The Serve config. A model's scaling settings move to `user_config`, where a change restarts nothing. */}}
{{- define "forebay.serveConfig" }}
{{- $facts := .Files.Get "files/facts.yaml" | fromYaml }}
{{- $live := deepCopy .Values.user_config }}
{{- $scaling := $live.scaling | default dict }}
{{- $models := list }}
{{- range $model := deepCopy .Values.models }}
  {{- $name := $model.name | default $model.model }}
  {{- range $key := $facts.scalingKeys }}
    {{- if hasKey $model $key }}
      {{- $_ := set $scaling $name (set (get $scaling $name | default dict) $key (get $model $key)) }}
      {{- $_ := unset $model $key }}
    {{- end }}
  {{- end }}
  {{- $models = append $models $model }}
{{- end }}
{{- /* With a name, stored work follows an upgrade that also replaces every model. */}}
{{- $jobs := ternary (dict "store" "redis" "deployment" .Release.Name) (dict "store" "off") .Values.redis.enabled }}
{{- $args := mergeOverwrite (dict "jobs" (deepCopy $jobs) "models" $models) (deepCopy .Values.args) }}
{{- if not (has $args.jobs.store (list $jobs.store "off")) }}
  {{- fail "args.jobs.store: gateways run in several pods, so their store is Redis or none. Remove it, and set redis.enabled." }}
{{- end }}
{{- if and .Values.redis.external (not .Values.redis.enabled) }}
  {{- fail "redis.external needs redis.enabled, or nothing is stored. Set both to true." }}
{{- end }}
{{- if gt (int .Values.gateways.min_replicas) (int .Values.gateways.max_replicas) }}
  {{- fail "gateways.min_replicas is above gateways.max_replicas." }}
{{- end -}}
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: forebay
    import_path: serve_app:build
    args: {{- toYaml $args | nindent 6 }}
    deployments:
      - name: Gateway
        num_replicas: auto
        autoscaling_config:
          min_replicas: {{ int .Values.gateways.min_replicas }}
          max_replicas: {{ int .Values.gateways.max_replicas }}
          upscale_delay_s: 5
          downscale_delay_s: 600
          policy: {policy_function: "serve_app:GatewayScaling"}
        ray_actor_options: {num_cpus: 0, resources: {gateway: 1}}
        user_config: {{- set $live "scaling" $scaling | toYaml | nindent 10 }}
{{- end }}
