# The dashboards as ConfigMaps, with the label that Grafana's sidecar looks for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
generatorOptions:
  disableNameSuffixHash: true
  labels:
    grafana_dashboard: "1"
configMapGenerator:
  - name: degas-dashboard-gpu-time
    files: [grafana/degas-gpu-time.json]
  - name: degas-dashboard-serving
    files: [grafana/degas-serving.json]
  - name: degas-dashboard-cluster
    files: [grafana/degas-cluster.json]
