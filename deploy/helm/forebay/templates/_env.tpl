{{/* A Ray pod's variables. Takes `root`, its `role`, and those `given`, which replace the chart's. */}}
{{- define "forebay.env" }}
{{- $given := .given | default dict }}
{{- $variables := list }}
{{- range include "forebay.ownEnv" . | fromYamlArray }}
  {{- if not (hasKey $given .name) }}{{ $variables = append $variables . }}{{ end }}
{{- end }}
{{- range $name, $value := $given }}
  {{- $variables = append $variables (dict "name" $name (ternary "valueFrom" "value" (kindIs "map" $value)) $value) }}
{{- end }}
{{- toYaml $variables }}
{{- end }}

{{- define "forebay.ownEnv" }}
{{- $name := .root.Release.Name }}
{{- $secret := include "forebay.secret" .root }}
# Fast mode, which a Serve config cannot turn on.
- {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
- {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
# HAProxy reloads when replicas change, and would cut older streams after 120 s.
- {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
# Above a gateway's queue and its running streams.
- {name: RAY_SERVE_HAPROXY_MAXCONN, value: "20000"}
# Ray writes this into HAProxy's defaults. It times out a silent client and a gateway that has vanished.
- name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
  value: {{ (.root.Files.Get "files/facts.yaml" | fromYaml).haproxyBalance | quote }}
# A gateway that is slow during a flood must not be taken for dead.
- {name: RAY_SERVE_HAPROXY_HEALTH_CHECK_FALL, value: "24"}
- {name: RAY_SERVE_HAPROXY_TIMEOUT_CONNECT_S, value: "60"}
# No engine process outlives its replica and keeps the GPU.
- {name: RAY_process_group_cleanup_enabled, value: "true"}
# For Ray's proxies and controller too.
- {name: RAY_worker_niceness, value: "0"}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: VLLM_NO_USAGE_STATS, value: "1"}
- {name: HF_HOME, value: /cache/huggingface}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: hf-token, optional: true}
{{- if ne .role "worker" }}
- {name: FOREBAY_API_KEYS_FILE, value: /etc/forebay/api-keys}
- {name: FOREBAY_GATEWAY_PODS, value: "1"}
- {name: FOREBAY_SERVICE_URL, value: "http://{{ $name }}-serve-svc:8000"}
{{- with .root.Values.redis }}
{{- if .enabled }}
- {name: FOREBAY_STORE, value: redis}
{{- if .external }}
- name: FOREBAY_REDIS_URL
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: redis-url}
{{- else }}
- name: FOREBAY_REDIS_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: redis-password}
- {name: FOREBAY_REDIS_URL, value: "redis://:$(FOREBAY_REDIS_PASSWORD)@{{ $name }}-redis:6379/1"}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
