apiVersion: apps/v1
kind: Deployment
metadata:
  name: mixtune
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: mixtune
      app.kubernetes.io/component: api
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would arrive as MIXTUNE_* variables.
      terminationGracePeriodSeconds: 30  # Runs live on the Ray cluster, and go on without the API.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: api
          image: mixtune
          command: [mixtune, serve, --host, 0.0.0.0, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - configMapRef: {name: mixtune-shared}
            - configMapRef: {name: mixtune-api}
            - secretRef: {name: mixtune-credentials, optional: true}
          env:
            - name: MIXTUNE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: mixtune-api, key: admin_key}
            - name: MIXTUNE_SECRETS_KEY
              valueFrom:
                secretKeyRef: {name: mixtune-encryption, key: secrets_key, optional: true}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: mixtune-ray, key: auth_token}
          # The port opens only once the database is migrated.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Until the Service has stopped sending requests here.
            preStop:
              exec: {command: [sleep, "5"]}
          # Inspections and merges run in this container, with torch.
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: mixtune
spec:
  selector:
    app.kubernetes.io/name: mixtune
    app.kubernetes.io/component: api
  ports:
    - {name: http, port: 8000, targetPort: http}
