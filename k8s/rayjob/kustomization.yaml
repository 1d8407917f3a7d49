# One run on a cluster of its own, with no service.
# Put in your registry here, your spec in job.yaml, and the output and the GPUs in ray-job.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mixtune
resources:
  - ray-job.yaml
  - network-policy.yaml
images:
  - {name: mixtune, newName: registry.example.com/mixtune, newTag: cuda}
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  # Add a chat template or a small data file here, and the spec can name it by a relative path.
  - name: mixtune-run-spec
    files: [job.yaml]
  - name: mixtune-run
    literals:
      - AWS_REGION=us-east-1
      - RAY_JOB_STOP_WAIT_TIME_S=600
      - RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=600
