# The service and its Ray cluster. It has no storage: apply an overlay. docs/deployment.md makes the secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mixtune
resources:
  - namespace.yaml
  - api.yaml
  - ray-cluster.yaml
  - network-policy.yaml
configurations:
  - references.yaml
configMapGenerator:
  - name: mixtune-api
    literals:
      - MIXTUNE_RAY_URL=http://mixtune-head-svc:8265
      - MIXTUNE_INTERNAL_URL=http://mixtune:8000
      # Who may use the Hub token and tracker keys in mixtune-credentials, such as hub,wandb:research. Nobody if empty.
      - MIXTUNE_SHARED_SECRETS=
  # For every pod of mixtune. A change here restarts the Ray cluster.
  - name: mixtune-shared
    literals:
      # How long a run may take to save, after `ray job stop` and after a worker pod's SIGTERM. Ray's defaults are
      # 3 s and 30 s. Keep the second below the Ray pods' terminationGracePeriodSeconds.
      - RAY_JOB_STOP_WAIT_TIME_S=600
      - RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=600
