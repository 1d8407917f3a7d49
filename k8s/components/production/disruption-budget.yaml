apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mixtune
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: mixtune, app.kubernetes.io/component: api}
