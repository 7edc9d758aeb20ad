# All but the model and its device, which an overlay adds.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: degas
resources:
  - namespace.yaml
  - rayservice.yaml
  - network.yaml
  - budgets.yaml
  - ../monitoring # remove this line on a cluster without prometheus-operator
labels:
  - pairs:
      app.kubernetes.io/part-of: degas
