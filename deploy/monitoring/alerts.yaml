groups:
  - name: forebay
    rules:
      - alert: ForebayDown
        # With no ready gateway, service discovery may have no target at all.
        expr: up{job="forebay"} == 0 or absent(up{job="forebay"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers /metrics, or the scrape's API key is refused.

      - alert: ForebayNoReplica
        # A model that rests at zero has a target of zero.
        expr: forebay_replicas == 0 and forebay_replicas_target > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no replica. /status gives the cause."

      - alert: ForebayReplicasPending
        expr: forebay_replicas > 0 and forebay_replicas < forebay_replicas_target
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer replicas than it ordered. The cluster may be out of GPUs."

      - alert: ForebayAtCapacity
        expr: forebay_queue_depth > 0 and forebay_replicas >= forebay_replicas_max
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has a standing queue at max_replicas."

      - alert: ForebayRequestsFailing
        # Clients' own mistakes and rate limits are not counted as failures.
        expr: |
          sum by (job, namespace, model) (rate(forebay_requests_total{
            outcome=~"internal_error|generation_failed|engine_died|start_failed|unavailable|queue_timeout|queue_full"
          }[5m]))
          / sum by (job, namespace, model) (rate(forebay_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} fail or are refused for want of capacity."

      - alert: ForebaySlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (job, namespace, model, le) (rate(forebay_time_to_first_token_seconds_bucket[5m]))) > 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} wait more than 3 s for a first token."

      - alert: ForebayReplicasFailing
        # Clients see only a pause, so nothing else would report it.
        expr: sum by (job, namespace, model, cause) (increase(forebay_resumes_total{cause!~"drained|swapped|yielded|preempted"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Streams of {{ $labels.model }} had to migrate: {{ $labels.cause }}."
