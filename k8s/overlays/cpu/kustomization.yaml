# For kind or minikube: SQLite, and runs on a volume that all pods mount.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mixtune
resources:
  - ../../base
  - volume.yaml
images:
  - {name: mixtune, newTag: cpu}
configMapGenerator:
  - name: mixtune-api
    behavior: merge
    literals:
      - MIXTUNE_STORAGE=/shared/storage
  - name: mixtune-shared
    behavior: merge
    literals:
      - HF_HOME=/shared/cache
patches:
  - path: api.yaml
  - path: ray-cluster.yaml
    target: {kind: RayCluster}
