{{/*
The worker groups that the models need, as `groups`: one for each GPU type and count. They are in the order
of the models, because KubeRay adds a group at the end in place, and starts a new cluster for any other change.
*/}}
{{- define "forebay.groups" }}
{{- $facts := .Files.Get "files/facts.yaml" | fromYaml }}
{{- $application := (include "forebay.serveConfig" . | fromYaml).applications | first }}
{{- $scaling := (first $application.deployments).user_config.scaling }}
{{- $groups := list }}
{{- $byName := dict }}
{{- range $model := $application.args.models }}
  {{- $gpus := ternary 1 0 (or (not (empty $model.gpu)) (has ($model.engine | default "vllm") $facts.gpuEngines)) }}
  {{- range $given := list (dig "vllm" "tensor_parallel_size" nil $model) (dig "vllm" "tensor-parallel-size" nil $model) $model.gpus_per_replica }}
    {{- if not (kindIs "invalid" $given) }}{{ $gpus = int $given }}{{ end }}
  {{- end }}
  {{- $type := ternary ($model.gpu | default "gpu" | trim | lower) "cpu" (gt $gpus 0) }}
  {{- if and $model.gpu (not (has (trim (upper $model.gpu)) $facts.gpuTypes)) }}
    {{- fail (printf "%s: unknown GPU type '%s'. Choose from: %s." $model.model $model.gpu (join ", " $facts.gpuTypes)) }}
  {{- end }}
  {{- $name := ternary (printf "%s-x%d" $type $gpus) $type (gt $gpus 1) }}
  {{- if not (hasKey $byName $name) }}
    {{- $_ := set $byName $name (dict "name" $name "type" $type "gpus" $gpus "floors" list) }}
    {{- $groups = append $groups (get $byName $name) }}
  {{- end }}
  {{- $group := get $byName $name }}
  {{- $_ := set $group "floors" (append $group.floors (dig ($model.name | default $model.model) "min_replicas" 1 $scaling)) }}
{{- end }}
{{- range $name, $_ := .Values.workerGroups }}
  {{- if not (hasKey $byName $name) }}
    {{- fail (printf "workerGroups.%s: no model needs this group. Choose from: %s." $name (keys $byName | sortAlpha | join ", ")) }}
  {{- end }}
{{- end }}
{{- dict "groups" $groups | toYaml }}
{{- end }}

{{/* One entry of workerGroupSpecs. Takes `root`, and a `group` of the list above. */}}
{{- define "forebay.workerGroup" }}
{{- $group := .group }}
{{- $values := .root.Values }}
{{- $type := get $values.gpuTypes $group.type }}
{{- $gpus := int $group.gpus }}
{{- $given := mergeOverwrite (deepCopy $values.workers) (get $values.workerGroups $group.name | default dict | deepCopy) }}
{{- /* Models may share a pod, so this many are surely needed. Ray adds the rest. */}}
{{- $first := 0 }}
{{- $memory := int $type.memoryGi }}
{{- range $floor := $group.floors }}
  {{- $first = max $first $floor }}
  {{- if and (not $floor) (gt (len $group.floors) 1) }}{{ $memory = add $type.memoryGi $type.sleepGi }}{{ end }}
{{- end }}
{{- $cpus := mul $type.cpus (max $gpus 1) | toString }}
{{- $limits := dict "memory" (printf "%dGi" (mul $memory (max $gpus 1))) }}
{{- if $gpus }}{{ $_ := set $limits "nvidia.com/gpu" (toString $gpus) }}{{ end }}
{{- $own := dict "resources" (dict "limits" $limits "requests" (merge (dict "cpu" $cpus) $limits)) }}
{{- if $type.nvidia }}
  {{- $_ := set $own "affinity" (include "forebay.affinity" (dict "name" $group.type "type" $type "larger" $given.largerGpu) | fromYaml) }}
{{- end }}
{{- $most := $given.maxPods | default 1000 -}}
groupName: {{ $group.name }}
replicas: {{ min $first $most }}
minReplicas: 0
maxReplicas: {{ int $most }}
{{- if $type.nvidia }}
# The node autoscaler cannot see the GPU type of a pod that does not exist yet.
labels:
  ray.io/accelerator-type: {{ upper $group.type }}
{{- end }}
rayStartParams:
  num-cpus: {{ quote $cpus }}
  num-gpus: {{ quote $gpus }}
  {{- if $type.nvidia }}
  resources: {{ dict (printf "accelerator_type:%s" (upper $group.type)) 1 | toJson | toJson | squote }}
  {{- end }}
template: {{- include "forebay.pod" (dict "root" .root "role" "worker" "gpus" $gpus "own" $own "given" $given) | nindent 2 }}
{{- end }}

{{/* A node that names the GPU type in any one of the usual labels. */}}
{{- define "forebay.affinity" -}}
{{- if and .larger (not .type.larger) }}{{ fail (printf "largerGpu: the %s has one size." (upper .name)) }}{{ end -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
    {{- range $label := list (list "nvidia.com/gpu.product" .type.nvidia) (list "cloud.google.com/gke-accelerator" .type.gke) (list "karpenter.k8s.aws/instance-gpu-name" (list .name)) }}
      {{- $names := list }}
      {{- range $name := last $label }}
        {{- if or (not $.larger) (contains $.type.larger $name) }}{{ $names = append $names $name }}{{ end }}
      {{- end }}
      {{- if $names }}
      - matchExpressions:
          - {key: {{ first $label }}, operator: In, values: {{ toJson $names }}}
      {{- end }}
    {{- end }}
{{- end }}
