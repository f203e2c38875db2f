apiVersion: apps/v1
kind: Deployment
metadata:
  name: quantd
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: {app.kubernetes.io/name: quantd}
  strategy:
    # An update must not wait for a spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 10
  template:
    metadata:
      labels: {app.kubernetes.io/name: quantd}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      # They would add variables whose names begin with QUANTD_.
      enableServiceLinks: false
      # More than the drain's delay and timeout together.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: quantd}
      containers:
        - name: quantd
          image: quantd
          env:
            # Fail, and not fall back to the CPU while holding a GPU.
            - {name: QUANTD_BACKEND, value: cuda}
            - {name: QUANTD_TLS_CERT, value: /etc/quantd/tls/tls.crt}
            - {name: QUANTD_TLS_KEY, value: /etc/quantd/tls/tls.key}
            - {name: QUANTD_TENANTS, value: /etc/quantd/tokens/tenants.json}
            # A service file, because libpq ignores a password file that its group can read.
            - {name: QUANTD_STORE, value: "postgresql:///?service=quantd"}
            - {name: PGSERVICEFILE, value: /etc/quantd/postgres/pg_service.conf}
            # The pod leaves DNS alongside SIGTERM, not before it.
            - {name: QUANTD_DRAIN_DELAY, value: 10s}
            - {name: QUANTD_DRAIN_TIMEOUT, value: 60s}
            # Clients look for new replicas only when a connection ends.
            - {name: QUANTD_MAX_CONNECTION_AGE, value: 2m}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          # Kubernetes' gRPC probes do not speak TLS.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          resources:
            # The memory budget is half of the limit.
            requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole folders, since a file mounted by subPath never changes.
          volumeMounts:
            - {name: tls, mountPath: /etc/quantd/tls, readOnly: true}
            - {name: tokens, mountPath: /etc/quantd/tokens, readOnly: true}
            - {name: postgres, mountPath: /etc/quantd/postgres, readOnly: true}
      volumes:
        # 288 is the mode 0440.
        - name: tls
          secret: {secretName: quantd-tls, defaultMode: 288}
        - name: tokens
          secret: {secretName: quantd-tenants, defaultMode: 288}
        - name: postgres
          secret: {secretName: quantd-postgres, defaultMode: 288}
