apiVersion: apps/v1
kind: Deployment
metadata:
  name: mixtune
spec:
  replicas: 2
  template:
    spec:
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: mixtune-cache}
      containers:
        - name: api
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: mixtune-api, key: database_password}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "4", memory: 16Gi}
          volumeMounts:
            - {name: cache, mountPath: /cache}
