# Degas, Prometheus and Grafana on one machine: `docker compose up`. For GPUs, add compose.gpu.yaml.
name: degas
services:
  degas:
    build: {context: ., dockerfile: k8s/Dockerfile, target: cpu}
    image: degas:0.1.0-cpu
    command: [degas, serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host, 0.0.0.0]
    environment: [DEGAS_API_KEY, HF_TOKEN]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    init: true
    shm_size: 2gb # for Ray's object store, and for images on their way to the engine
    stop_grace_period: 150s # above --shutdown-grace
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, --quiet, --output-document, /dev/null, "http://127.0.0.1:8000/health"]
      start_period: 10m

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/degas/prometheus.yaml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./dashboards/prometheus:/etc/degas:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      # Anyone on this machine may look, and nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/degas-gpu-time.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./dashboards/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards/grafana:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
