- op: add
  path: /spec/headGroupSpec/template/spec/volumes
  value: [{name: data, persistentVolumeClaim: {claimName: mixtune}}]
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts
  value: [{name: data, subPath: shared, mountPath: /shared}]
- op: copy
  from: /spec/headGroupSpec/template/spec/volumes
  path: /spec/workerGroupSpecs/0/template/spec/volumes
- op: copy
  from: /spec/headGroupSpec/template/spec/containers/0/volumeMounts
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts
