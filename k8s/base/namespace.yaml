apiVersion: v1
kind: Namespace
metadata:
  name: mixtune
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/audit: restricted
