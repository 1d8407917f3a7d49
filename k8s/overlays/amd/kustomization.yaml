# AMD GPUs. Put in your registry and bucket here, and your kind of node in workers.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mixtune
resources:
  - ../../base
components:
  - ../../components/production
images:
  - {name: mixtune, newName: registry.example.com/mixtune, newTag: rocm}
configMapGenerator:
  - name: mixtune-api
    behavior: merge
    literals:
      - MIXTUNE_STORAGE=s3://your-bucket/mixtune
  - name: mixtune-shared
    behavior: merge
    literals:
      - AWS_REGION=us-east-1
      # - AWS_ENDPOINT_URL=https://s3.example.com
patches:
  - path: workers.yaml
    target: {kind: RayCluster}
