apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mixtune-run
  labels:
    kueue.x-k8s.io/queue-name: mixtune  # Your LocalQueue. Without Kueue the label does nothing.
spec:
  entrypoint: mixtune train /spec/job.yaml --output s3://your-bucket/runs/first
  backoffLimit: 2  # Each new attempt goes on from the last checkpoint.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        metadata:
          labels: &labels
            app.kubernetes.io/instance: mixtune-run
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          terminationGracePeriodSeconds: 630
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - name: spec
              configMap: {name: mixtune-run-spec}
          containers:
            - name: ray
              image: mixtune
              envFrom: &environment
                - configMapRef: {name: mixtune-run}
                - secretRef: {name: mixtune-credentials, optional: true}
              env:
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}  # The hook below has drained it.
              # Makes the run save, and waits for that.
              lifecycle:
                preStop:
                  exec: {command: [python, -m, mixtune.cluster.retire]}
              volumeMounts: &mounts
                - {name: spec, mountPath: /spec, readOnly: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    workerGroupSpecs:
      # A fixed size, which Kueue admits as a whole.
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        template:
          metadata:
            labels: *labels
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            terminationGracePeriodSeconds: 630
            securityContext: *pod-security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            volumes: *volumes
            containers:
              - name: ray
                image: mixtune
                envFrom: *environment
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "8", memory: 64Gi}
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
                securityContext: *container-security
  # Its log is the run's: kubectl logs -n mixtune -f job/mixtune-run
  submitterPodTemplate:
    metadata:
      labels: *labels
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: *pod-security
      containers:
        - name: submitter
          image: mixtune
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext: *container-security
