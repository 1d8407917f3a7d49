# What the GPU overlays share: PostgreSQL, two API replicas, a model cache, and workers that may be on spot nodes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - postgres.yaml
  - cache.yaml
  - disruption-budget.yaml
configMapGenerator:
  - name: mixtune-api
    behavior: merge
    literals:
      - MIXTUNE_DATABASE_URL=postgresql://mixtune@mixtune-postgres/mixtune
  - name: mixtune-shared
    behavior: merge
    literals:
      - HF_HOME=/cache
patches:
  - path: api.yaml
  - path: ray-cluster.yaml
    target: {kind: RayCluster}
