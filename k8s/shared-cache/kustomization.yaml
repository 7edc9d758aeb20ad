# One model cache for all pods, so that a new replica downloads nothing. Needs a storage class with ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |-
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
        value:
          name: cache
          persistentVolumeClaim: {claimName: degas-cache}
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/0
        value:
          name: cache
          persistentVolumeClaim: {claimName: degas-cache}
