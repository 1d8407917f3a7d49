- op: add
  path: /spec/headGroupSpec/template/spec/volumes
  value: [{name: cache, persistentVolumeClaim: {claimName: mixtune-cache}}]
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts
  value: [{name: cache, mountPath: /cache}]
- op: copy
  from: /spec/headGroupSpec/template/spec/volumes
  path: /spec/workerGroupSpecs/0/template/spec/volumes
- op: copy
  from: /spec/headGroupSpec/template/spec/containers/0/volumeMounts
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts

# The head tokenises while no worker is up, and exports.
- op: replace
  path: /spec/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: "4", memory: 24Gi}
    limits: {cpu: "8", memory: 24Gi}
# Losing it interrupts every run. Not all clouds taint their spot nodes, so it avoids them by their labels.
- op: add
  path: /spec/headGroupSpec/template/spec/affinity
  value:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
              - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
              - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
              - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}

- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
    - {key: kubernetes.azure.com/scalesetpriority, operator: Equal, value: spot, effect: NoSchedule}
# KubeRay then counts CPUs and GPUs from the container's limits.
- op: remove
  path: /spec/workerGroupSpecs/0/rayStartParams/num-cpus
