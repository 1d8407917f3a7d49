# InfiniBand or RoCE for the workers, through the RDMA shared device plugin. Use its resource name if it is another.
# NCCL pins memory, which takes IPC_LOCK. Only the `privileged` Pod Security level allows that capability.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Namespace}
    patch: |
      - {op: replace, path: /metadata/labels/pod-security.kubernetes.io~1enforce, value: privileged}
  - target: {kind: RayCluster}
    path: ray-cluster.yaml
