apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - monitor.yaml
  - rules.yaml
  - ../../dashboards
labels:
  # kube-prometheus-stack takes only the monitors and rules that carry the name of its Helm release.
  - pairs:
      release: prometheus
