# No CPU limit: a throttled engine leaves its GPU waiting.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
    limits: {memory: 12Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
