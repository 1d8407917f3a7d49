- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a
  value: "1"
# Kubernetes gives added capabilities to root alone. So the container starts as root, and hands IPC_LOCK and nothing
# else to the image's user, who runs KubeRay's start command.
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/securityContext
  value:
    runAsNonRoot: false
    runAsUser: 0
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL], add: [IPC_LOCK, SETUID]}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/command
  value: [setpriv, --reuid=1000, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, bash, -c]
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/args
  value: ["ulimit -n 65536; exec $(KUBERAY_GEN_RAY_START_CMD)"]
- op: add
  path: /spec/workerGroupSpecs/0/template/metadata
  value:
    annotations: {ray.io/overwrite-container-cmd: "true"}
