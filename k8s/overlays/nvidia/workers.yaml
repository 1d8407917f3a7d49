# A pod is a whole node of 8 GPUs, so that they talk over the node's own links.
- {op: replace, path: /spec/workerGroupSpecs/0/groupName, value: h100}
- {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 4}
# What `compute.accelerator` asks for. The autoscaler must know it before any such pod is up.
- op: add
  path: /spec/workerGroupSpecs/0/resources
  value: {"accelerator_type:H100": "1"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/nodeSelector
  value: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations/-
  value: {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "64", memory: 900Gi}
    limits: {cpu: "64", memory: 900Gi, nvidia.com/gpu: "8"}
