apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: degas
resources:
  - ../../base
# components: [../../shared-cache]
images:
  - name: degas
    newName: degas # the name under which you pushed the image
    newTag: 0.1.0-cpu
patches:
  - path: serve.yaml
  - path: pod.yaml
    target: {kind: RayService}
