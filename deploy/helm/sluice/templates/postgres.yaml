{{- if not .Values.postgres.existingSecret }}
{{- $it := list $ "postgres" }}
{{- $values := .Values.postgres.bundled }}
{{- if not (lookup "v1" "Secret" .Release.Namespace "sluice-postgres") }}
{{- $owner := randAlphaNum 32 }}
{{- $reader := randAlphaNum 32 }}
{{- $database := printf "%s/sluice?sslmode=disable" (include "sluice.address" $it) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "sluice.metadata" $it | nindent 2 }}
  annotations: {{- include "sluice.generated" $ | nindent 4 }}
data:
  password: {{ b64enc $owner }}
  reader-password: {{ b64enc $reader }}
  url: {{ printf "postgres://sluice:%s@%s" $owner $database | b64enc }}
  reader-url: {{ printf "postgres://sluice_reader:%s@%s" $reader $database | b64enc }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
data:
  # The dashboard's login. The migrations give the role its rights.
  reader.sql: |
    \getenv password READER_PASSWORD
    set log_min_error_statement = panic;
    create role sluice_dashboard nologin;
    create role sluice_reader login password :'password' in role sluice_dashboard;
---
apiVersion: v1
kind: Service
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "sluice.selector" "postgres" | nindent 4 }}
  ports:
    - {name: main, port: {{ include "sluice.port" "postgres" }}, targetPort: main}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
spec:
  serviceName: sluice-postgres
  selector:
    matchLabels: {{- include "sluice.selector" "postgres" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sluice.podLabels" $it | nindent 8 }}
      annotations: {{ toJson .Values.pods.annotations }}
    spec:
      {{- include "sluice.podSettings" $ | nindent 6 }}
      automountServiceAccountToken: false
      # The image's user `postgres`.
      securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: postgres
          image: {{ quote $values.image }}
          args: [--max_connections=200]
          env:
            - {name: PGDATA, value: /var/lib/postgresql/sluice}
            - {name: POSTGRES_USER, value: sluice}
            - {name: POSTGRES_DB, value: sluice}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: sluice-postgres, key: password}
            - name: READER_PASSWORD
              valueFrom:
                secretKeyRef: {name: sluice-postgres, key: reader-password}
          ports:
            - {name: main, containerPort: {{ include "sluice.port" "postgres" }}}
          # Over TCP, which is closed while the image sets the database up.
          readinessProbe:
            exec:
              command: [pg_isready, --host=localhost, --username=sluice]
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext: {{- include "sluice.restricted" $ | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql}
            - {name: setup, mountPath: /docker-entrypoint-initdb.d, readOnly: true}
            - {name: sockets, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: setup, configMap: {name: sluice-postgres}}
        - {name: sockets, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
  {{- if not $values.persistent }}
        - {name: data, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $values.size }}}
  {{- end }}
{{- end }}
