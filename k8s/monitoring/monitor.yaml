# Only the head is scraped. Every pod's port gives the series of all replicas, so two would count them twice.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: degas
spec:
  jobLabel: app.kubernetes.io/part-of
  selector:
    matchLabels:
      app.kubernetes.io/part-of: degas
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
