{{/*
The worker groups that the models need, as `groups`: one for each GPU type and count, and another
for its spot nodes. They are in the order of the models, because KubeRay adds a group at the end in place,
and starts a new cluster for any other change.
*/}}
{{- define "forebay.groups" }}
{{- $facts := .Files.Get "files/facts.yaml" | fromYaml }}
{{- $application := (include "forebay.serveConfig" . | fromYaml).applications | first }}
{{- $scaling := (first $application.deployments).user_config.scaling }}
{{- $groups := list }}
{{- $byName := dict }}
{{- $hasSpot := false }}
{{- range $application.args.models }}{{ $hasSpot = or $hasSpot .spot }}{{ end }}
{{- range $model := $application.args.models }}
  {{- $floor := dig ($model.name | default $model.model) "min_replicas" 1 $scaling }}
  {{- $onDemand := dig ($model.name | default $model.model) "min_on_demand" 0 $scaling }}
  {{- range $spot := ternary (list true false) (list false) (not (empty $model.spot)) }}
  {{- range $rank, $entry := ternary $model.gpu (list $model.gpu) (kindIs "slice" $model.gpu) | default (list "") }}
    {{- $own := ternary $entry (dict "type" $entry) (kindIs "map" $entry) }}
    {{- $gpus := ternary 1 0 (or (not (empty $own.type)) (has ($model.engine | default "vllm") $facts.gpuEngines)) }}
    {{- $nodes := 0 }}
    {{- $vllm := dict }}
    {{- range $settings := list $model $own }}
      {{- $_ := unset $vllm "tensor_parallel_size" }}
      {{- $_ := unset $vllm "nnodes" }}
      {{- range $key, $value := $settings.vllm }}{{ $_ := set $vllm (replace "-" "_" $key) $value }}{{ end }}
      {{- with $vllm.tensor_parallel_size }}
        {{- $gpus = mul . ($vllm.pipeline_parallel_size | default 1) ($vllm.prefill_context_parallel_size | default 1) }}
      {{- end }}
      {{- if not (kindIs "invalid" $settings.gpus_per_replica) }}{{ $gpus = int $settings.gpus_per_replica }}{{ end }}
      {{- $nodes = $settings.nodes_per_replica | default $vllm.nnodes | default $nodes | int }}
    {{- end }}
    {{- $nodes = $nodes | default (div (add $gpus $facts.nodeGpus -1) $facts.nodeGpus) | default 1 }}
    {{- if mod $gpus $nodes }}{{ fail (printf "%s: %d GPUs do not spread evenly over %d nodes." $model.model $gpus $nodes) }}{{ end }}
    {{- $gpus = div $gpus $nodes }}
    {{- $type := ternary ($own.type | default "gpu" | trim | lower) "cpu" (gt $gpus 0) }}
    {{- if and $model.gpu (not (has (upper $type) $facts.gpuTypes)) }}
      {{- fail (printf "%s: unknown GPU type '%s'. Choose from: %s." $model.model ($own.type | default "") (join ", " $facts.gpuTypes)) }}
    {{- end }}
    {{- $name := print $type (ternary (printf "-x%d" $gpus) "" (gt $gpus 1)) (ternary (printf "-%dnodes" $nodes) "" (gt $nodes 1)) (ternary "-spot" "" $spot) }}
    {{- if not (hasKey $byName $name) }}
      {{- $market := ternary "spot" (ternary "on-demand" "" (not (empty $hasSpot))) $spot }}
      {{- $_ := set $byName $name (dict "name" $name "type" $type "gpus" $gpus "nodes" $nodes "market" $market "floors" list "first" 0) }}
      {{- $groups = append $groups (get $byName $name) }}
    {{- end }}
    {{- $group := get $byName $name }}
    {{- $_ := set $group "floors" (append $group.floors $floor) }}
    {{- /* Models may share a pod, so this many are surely needed. Ray adds the rest. */}}
    {{- if not $rank }}
      {{- $_ := set $group "first" (max $group.first (ternary $onDemand (sub $floor $onDemand) (and (not (empty $model.spot)) (not $spot)))) }}
    {{- end }}
  {{- end }}
  {{- end }}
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
{{- $spot := eq $group.market "spot" }}
{{- $memory := int $type.memoryGi }}
{{- range $floor := $group.floors }}
  {{- if and (not $floor) (gt (len $group.floors) 1) }}{{ $memory = add $type.memoryGi $type.sleepGi }}{{ end }}
{{- end }}
{{- $cpus := mul $type.cpus (max $gpus 1) | toString }}
{{- $limits := dict "memory" (printf "%dGi" (mul $memory (max $gpus 1))) }}
{{- if $gpus }}{{ $_ := set $limits "nvidia.com/gpu" (toString $gpus) }}{{ end }}
{{- $own := dict "resources" (dict "limits" $limits "requests" (merge (dict "cpu" $cpus) $limits)) }}
{{- if or $type.nvidia $group.market }}
  {{- $_ := set $own "affinity" (include "forebay.affinity" (dict "name" $group.type "type" $type "larger" $given.largerGpu "market" $group.market "spotLabels" $values.spotLabels) | fromYaml) }}
{{- end }}
{{- $most := div ($given.maxPods | default 1000) $group.nodes -}}
groupName: {{ $group.name }}
replicas: {{ min $group.first $most }}
minReplicas: 0
maxReplicas: {{ int $most }}
{{- if gt (int $group.nodes) 1 }}
numOfHosts: {{ $group.nodes }}
{{- end }}
{{- if or $type.nvidia $spot }}
# The node autoscaler cannot see the GPU type of a pod that does not exist yet.
labels:
  {{- if $type.nvidia }}
  ray.io/accelerator-type: {{ upper $group.type }}
  {{- end }}
  {{- if $spot }}
  ray.io/market-type: spot
  {{- end }}
{{- end }}
rayStartParams:
  num-cpus: {{ quote $cpus }}
  num-gpus: {{ quote $gpus }}
  {{- if $type.nvidia }}
  resources: {{ dict (printf "accelerator_type:%s" (upper $group.type)) 1 | toJson | toJson | squote }}
  {{- end }}
template: {{- include "forebay.pod" (dict "root" .root "role" "worker" "gpus" $gpus "spot" $spot "own" $own "given" $given) | nindent 2 }}
{{- end }}

{{/* A node that names the GPU type in any one of the usual labels, and is of the `market`, if one is given. */}}
{{- define "forebay.affinity" -}}
{{- if and .larger (not .type.larger) }}{{ fail (printf "largerGpu: the %s has one size." (upper .name)) }}{{ end -}}
{{- $types := list }}
{{- range $label := list (list "nvidia.com/gpu.product" .type.nvidia) (list "cloud.google.com/gke-accelerator" .type.gke) (list "karpenter.k8s.aws/instance-gpu-name" (list .name)) }}
  {{- $names := list }}
  {{- range $name := last $label }}
    {{- if or (not $.larger) (contains $.type.larger $name) }}{{ $names = append $names $name }}{{ end }}
  {{- end }}
  {{- if and $names $.type.nvidia }}{{ $types = append $types (list (dict "key" (first $label) "operator" "In" "values" $names)) }}{{ end }}
{{- end }}
{{- /* A spot node has any one of the labels, and an on-demand node has none. */}}
{{- $anyOne := list }}
{{- $none := list }}
{{- range $key, $value := ternary .spotLabels dict (not (empty .market)) }}
  {{- $anyOne = append $anyOne (list (dict "key" $key "operator" "In" "values" (list $value))) }}
  {{- $none = append $none (dict "key" $key "operator" "NotIn" "values" (list $value)) }}
{{- end -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
    {{- range $type := $types | default (list list) }}
      {{- range $market := ternary $anyOne (list $none) (eq $.market "spot") }}
      - matchExpressions: {{ concat $type $market | toJson }}
      {{- end }}
    {{- end }}
{{- end }}
