global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  # Every gateway reports the whole cluster, so list one address for each cluster: the one that clients use.
  - job_name: forebay
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # With API keys on, the secret of an operator's key:
    # authorization:
    #   credentials_file: /etc/prometheus/forebay-key
