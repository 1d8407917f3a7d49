# A pod is a whole node of 8 GPUs, so that they talk over the node's own links.
- {op: replace, path: /spec/workerGroupSpecs/0/groupName, value: mi300x}
- {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 4}
# What `compute.accelerator` asks for. The autoscaler must know it before any such pod is up.
- op: add
  path: /spec/workerGroupSpecs/0/resources
  value: {"accelerator_type:AMD-Instinct-MI300X-OAM": "1"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/nodeSelector
  value: {amd.com/gpu.product-name: AMD_Instinct_MI300X_OAM}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations/-
  value: {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "64", memory: 900Gi}
    limits: {cpu: "64", memory: 900Gi, amd.com/gpu: "8"}
# The groups that own /dev/kfd and /dev/dri on your nodes: `getent group video render`.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/securityContext/supplementalGroups
  value: [44, 109]
