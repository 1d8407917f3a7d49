# One instance, with no failover. For a managed database, leave this out and set MIXTUNE_DATABASE_URL.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mixtune-postgres
spec:
  serviceName: mixtune-postgres
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: mixtune
      app.kubernetes.io/component: database
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17-bookworm
          ports:
            - {name: postgres, containerPort: 5432}
          env:
            - {name: POSTGRES_USER, value: mixtune}
            - {name: POSTGRES_DB, value: mixtune}
            - {name: PGDATA, value: /var/lib/postgresql/data/mixtune}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: mixtune-api, key: database_password}
          readinessProbe:
            exec: {command: [pg_isready, --host=127.0.0.1, --username=mixtune]}
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mixtune-postgres
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: mixtune, app.kubernetes.io/component: database}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mixtune-postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mixtune, app.kubernetes.io/component: database}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: mixtune, app.kubernetes.io/component: api}
      ports:
        - port: 5432
