# A node drain never takes the last pod of a kind. A RayCluster has no scale that maxUnavailable could refer to.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: degas-head
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: degas
      ray.io/node-type: head
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: degas-gateway
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: degas
      ray.io/group: gateway
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: degas-model
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: degas
      ray.io/group: model
