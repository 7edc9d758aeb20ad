apiVersion: v1
kind: Namespace
metadata:
  name: degas
  labels:
    pod-security.kubernetes.io/enforce: restricted
