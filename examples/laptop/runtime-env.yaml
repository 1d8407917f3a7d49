# For a cluster that has mixtune. Ray kills a job this long after `ray job stop`; its default of 3 s saves nothing.
# Everyone who can list Ray's jobs can read this file's values: put no secret here.
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "600"
