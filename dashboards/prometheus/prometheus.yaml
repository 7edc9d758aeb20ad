# For compose.yaml, and a start for any other Prometheus.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  # One address for each server. Any gateway gives the series of all replicas, so a second would count them twice.
  - job_name: degas
    static_configs:
      - targets: ["degas:8000"]
