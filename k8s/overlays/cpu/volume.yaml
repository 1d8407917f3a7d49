# ReadWriteOnce lets the pods of one node share it, which is all that kind's volumes offer.
# To spread over several nodes, ask for ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mixtune
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
