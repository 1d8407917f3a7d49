# Whoever reaches Ray can run code on it. Only its own pods may, and the API: on the Jobs port, and on the
# port that each chat replica picks.
# `kubectl port-forward` is not subject to this.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mixtune-ray
spec:
  podSelector:
    matchLabels: {ray.io/cluster: mixtune}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: mixtune}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: mixtune, app.kubernetes.io/component: api}
