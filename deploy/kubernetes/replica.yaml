# A replica is ready once it has a model, and stays so while Kafka is away.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ftrl-replica
spec:
  replicas: 2
  selector:
    matchLabels: { app: ftrl-replica }
  template:
    metadata:
      labels: { app: ftrl-replica }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: ftrl-replica }
      containers:
        - name: replica
          image: ftrl-stream
          args: [serve, -c, /etc/ftrl-stream/settings.toml]
          envFrom:
            - secretRef: { name: ftrl-replica, optional: true }
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Requests go on arriving until the Service has heard that the pod is leaving.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/ftrl-stream, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: settings
          configMap: { name: ftrl-settings }
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ftrl-replica
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: ftrl-replica }
---
apiVersion: v1
kind: Service
metadata:
  name: ftrl-replica
spec:
  selector: { app: ftrl-replica }
  ports:
    - { name: http, port: 80, targetPort: http }
