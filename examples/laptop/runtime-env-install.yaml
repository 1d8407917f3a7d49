# Installs mixtune on a cluster that has only Ray, once a node. The working folder must hold the wheel and
# constraints.txt; docs/deployment.md has the commands.
pip:
  - --constraint ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/constraints.txt
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/mixtune-0.1.0-py3-none-any.whl
config:
  setup_timeout_seconds: 1800  # torch is gigabytes.
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "600"
