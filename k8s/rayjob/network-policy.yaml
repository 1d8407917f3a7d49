# The run's pods reach each other, and KubeRay's operator asks the Jobs port how the run is doing.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mixtune-run
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: mixtune-run}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: mixtune-run}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
