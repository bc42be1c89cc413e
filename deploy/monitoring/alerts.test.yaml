# promtool test rules deploy/monitoring/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a failing scrape alerts after two minutes
    interval: 1m
    input_series:
      - {series: 'up{job="forebay"}', values: 1 1 0 0 0 0}
    alert_rule_test:
      - {eval_time: 3m, alertname: ForebayDown, exp_alerts: []}
      - eval_time: 5m
        alertname: ForebayDown
        exp_alerts: &down
          - exp_labels: {severity: critical, job: forebay}
            exp_annotations: {summary: "No gateway answers /metrics, or the scrape's API key is refused."}

  - name: having no target alerts too
    interval: 1m
    input_series: []
    alert_rule_test:
      - {eval_time: 3m, alertname: ForebayDown, exp_alerts: *down}

  - name: missing replicas alert, and a resting model does not
    interval: 1m
    input_series:
      - {series: 'forebay_replicas{model="broken"}', values: 0+0x30}
      - {series: 'forebay_replicas_target{model="broken"}', values: 1+0x30}
      - {series: 'forebay_replicas{model="resting"}', values: 0+0x30}
      - {series: 'forebay_replicas_target{model="resting"}', values: 0+0x30}
      - {series: 'forebay_replicas{model="short"}', values: 2+0x30}
      - {series: 'forebay_replicas_target{model="short"}', values: 4+0x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: ForebayNoReplica, exp_alerts: []}
      - eval_time: 25m
        alertname: ForebayNoReplica
        exp_alerts:
          - exp_labels: {severity: critical, model: broken}
            exp_annotations: {summary: broken has no replica. /status gives the cause.}
      - eval_time: 25m
        alertname: ForebayReplicasPending
        exp_alerts:
          - exp_labels: {severity: warning, model: short}
            exp_annotations: {summary: short has fewer replicas than it ordered. The cluster may be out of GPUs.}

  - name: a queue alerts only when no replica can be added
    interval: 1m
    input_series:
      - {series: 'forebay_queue_depth{model="full"}', values: 9+0x15}
      - {series: 'forebay_replicas{model="full"}', values: 4+0x15}
      - {series: 'forebay_replicas_max{model="full"}', values: 4+0x15}
      - {series: 'forebay_queue_depth{model="growing"}', values: 9+0x15}
      - {series: 'forebay_replicas{model="growing"}', values: 2+0x15}
      - {series: 'forebay_replicas_max{model="growing"}', values: 4+0x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: ForebayAtCapacity
        exp_alerts:
          - exp_labels: {severity: warning, model: full}
            exp_annotations: {summary: full has a standing queue at max_replicas.}

  - name: the server's failures alert, and clients' mistakes do not
    interval: 1m
    input_series:
      - {series: 'forebay_requests_total{model="a", outcome="ok"}', values: 0+90x15}
      - {series: 'forebay_requests_total{model="a", outcome="queue_full"}', values: 0+10x15}
      - {series: 'forebay_requests_total{model="b", outcome="ok"}', values: 0+50x15}
      - {series: 'forebay_requests_total{model="b", outcome="invalid_request"}', values: 0+50x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: ForebayRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations: {summary: Over 5% of requests to a fail or are refused for want of capacity.}

  - name: slow first tokens alert
    interval: 1m
    input_series:
      - {series: 'forebay_time_to_first_token_seconds_bucket{model="slow", le="3.0"}', values: 0+90x25}
      - {series: 'forebay_time_to_first_token_seconds_bucket{model="slow", le="5.0"}', values: 0+100x25}
      - {series: 'forebay_time_to_first_token_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x25}
      - {series: 'forebay_time_to_first_token_seconds_bucket{model="quick", le="3.0"}', values: 0+99x25}
      - {series: 'forebay_time_to_first_token_seconds_bucket{model="quick", le="5.0"}', values: 0+100x25}
      - {series: 'forebay_time_to_first_token_seconds_bucket{model="quick", le="+Inf"}', values: 0+100x25}
    alert_rule_test:
      - eval_time: 20m
        alertname: ForebaySlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: Over 5% of requests to slow wait more than 3 s for a first token.}

  - name: a replica's death alerts for ten minutes, and a scale-down or a batch never
    interval: 1m
    input_series:
      - {series: 'forebay_resumes_total{model="a", cause="died"}', values: 0 0 12+0x20}
      - {series: 'forebay_resumes_total{model="a", cause="drained"}', values: 0+5x22}
      - {series: 'forebay_resumes_total{model="a", cause="yielded"}', values: 0+5x22}
    alert_rule_test:
      - eval_time: 4m
        alertname: ForebayReplicasFailing
        exp_alerts:
          - exp_labels: {severity: warning, model: a, cause: died}
            exp_annotations: {summary: "Streams of a had to migrate: died."}
      - {eval_time: 15m, alertname: ForebayReplicasFailing, exp_alerts: []}
