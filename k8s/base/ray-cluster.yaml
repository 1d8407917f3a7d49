# KubeRay adds the start command, the probes, /dev/shm, the token's variables, and the Service mixtune-head-svc.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mixtune
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: mixtune-ray}
  # A new image replaces all pods at once: Ray's nodes must be of one version.
  upgradeStrategy: {type: Recreate}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    resources:
      requests: {cpu: 100m, memory: 512Mi}
      limits: {cpu: 500m, memory: 512Mi}
    securityContext: &container-security
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # It holds the runs' drivers, and no training.
      num-gpus: "0"
      disable-usage-stats: "true"
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        enableServiceLinks: false
        terminationGracePeriodSeconds: 630
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: mixtune
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            envFrom:
              - configMapRef: {name: mixtune-shared}
              - secretRef: {name: mixtune-credentials, optional: true}
            env:
              # The key with which `mixtune train --service` reports.
              - name: MIXTUNE_API_KEY
                valueFrom:
                  secretKeyRef: {name: mixtune-reports, key: api_key, optional: true}
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}  # The hook below has drained it.
            # Makes every run save, and waits for that.
            lifecycle:
              preStop:
                exec: {command: [python, -m, mixtune.cluster.retire]}
            resources:
              requests: {cpu: 500m, memory: 3Gi}
              limits: {cpu: "2", memory: 6Gi}
            securityContext: *container-security
  workerGroupSpecs:
    - groupName: cpu
      minReplicas: 0
      maxReplicas: 2
      rayStartParams:
        num-cpus: "1"  # One worker a pod, with a thread for each of the pod's cores.
      template:
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          terminationGracePeriodSeconds: 630
          securityContext: *pod-security
          containers:
            - name: ray
              image: mixtune
              envFrom:
                - configMapRef: {name: mixtune-shared}
                - secretRef: {name: mixtune-credentials, optional: true}
              resources:
                requests: {cpu: "1", memory: 3Gi}
                limits: {cpu: "2", memory: 6Gi}
              securityContext: *container-security
