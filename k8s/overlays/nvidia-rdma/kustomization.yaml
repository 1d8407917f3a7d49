# The NVIDIA overlay with RDMA. The component goes on top of a finished overlay, the AMD one likewise.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../nvidia
components:
  - ../../components/rdma
