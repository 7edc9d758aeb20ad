apiVersion: 1
providers:
  - name: degas
    type: file
    folder: Degas
    options:
      path: /etc/grafana/dashboards
