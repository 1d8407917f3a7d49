# Where a RayCluster names a ConfigMap, so that Kustomize can put in the generated name.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: RayCluster, path: spec/headGroupSpec/template/spec/containers/envFrom/configMapRef/name}
      - {kind: RayCluster, path: spec/workerGroupSpecs/template/spec/containers/envFrom/configMapRef/name}
