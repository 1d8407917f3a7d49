apiVersion: apps/v1
kind: Deployment
metadata:
  name: mixtune
spec:
  strategy: {type: Recreate}  # SQLite serves one process.
  template:
    spec:
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: mixtune}
      containers:
        - name: api
          volumeMounts:
            - {name: data, subPath: shared, mountPath: /shared}
            - {name: data, subPath: database, mountPath: /var/lib/mixtune}
