# Base models, downloaded once for all pods. Name a storageClassName if the default one has no ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mixtune-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
