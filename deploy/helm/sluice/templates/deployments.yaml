{{- range $service := include "sluice.services" . | splitList " " }}
{{- $it := list $ $service }}
{{- $values := get $.Values $service }}
{{- $config := include "sluice.config" $it }}
{{- $hasAccount := has $service (list "webhook" "controller" "training") }}
{{- $hasDatabase := has $service (list "queue" "dashboard") }}
{{- $hasDatabaseCa := and $hasDatabase $.Values.postgres.caSecret }}
{{- $hasKubeletApi := and (eq $service "controller") (include "sluice.servesKubeletApi" $) }}
{{- /* Secrets by their directory in /etc/sluice. Mounted whole, they are kept up to date. */}}
{{- $secrets := dict }}
{{- if ne $service "dashboard" }}
{{- $_ := set $secrets "tls" (dict "secretName" (printf "sluice-%s-tls" $service)) }}
{{- else if include "sluice.dashboardHasPassword" $ }}
{{- $_ := set $secrets "password" (dict "secretName" ($values.passwordSecret | default "sluice-dashboard")) }}
{{- end }}
{{- if $hasDatabaseCa }}
{{- $_ := set $secrets "postgres" (dict "secretName" $.Values.postgres.caSecret "items" (list (dict "key" "ca.crt" "path" "ca.crt"))) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
data: {{- $config | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  # A version that cannot start replaces nothing.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "sluice.selector" $service | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sluice.podLabels" $it | nindent 8 }}
      {{- $scraping := dict "prometheus.io/scrape" "true" "prometheus.io/port" (include "sluice.port" "metrics") }}
      annotations: {{- merge (dict "checksum/config" (sha256sum $config)) $.Values.pods.annotations $scraping | toYaml | nindent 8 }}
    spec:
      {{- include "sluice.podSettings" $ | nindent 6 }}
      {{- if $hasAccount }}
      serviceAccountName: sluice-{{ $service }}
      {{- end }}
      automountServiceAccountToken: {{ $hasAccount }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "sluice.selector" $service | nindent 14 }}
      containers:
        - name: {{ $service }}
          image: {{ include "sluice.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [serve, {{ $service }}, --config, /etc/sluice/config/sluice.yaml]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if has $service (list "controller" "matcher") }}
            - name: SLUICE_{{ upper $service }}__ADDRESS
              value: "{{ eq $.Values.ipFamily "IPv6" | ternary "[$(POD_IP)]" "$(POD_IP)" }}:{{ include "sluice.port" $service }}"
            {{- end }}
            {{- if $hasKubeletApi }}
            - name: SLUICE_CONTROLLER__KUBELET_ADDRESS
              value: $(POD_IP)
            {{- end }}
            {{- if $hasDatabase }}
            {{- $keys := $.Values.postgres.existingSecret | empty | ternary (dict "urlKey" "url" "readerUrlKey" "reader-url") $.Values.postgres }}
            - name: SLUICE_{{ upper $service }}__DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: {{ $.Values.postgres.existingSecret | default "sluice-postgres" | quote }}
                  key: {{ eq $service "queue" | ternary $keys.urlKey $keys.readerUrlKey | quote }}
            {{- end }}
            {{- if $hasDatabaseCa }}
            - name: PGSSLROOTCERT
              value: /etc/sluice/postgres/ca.crt
            {{- end }}
          ports:
            - {name: main, containerPort: {{ include "sluice.port" $service }}}
            - {name: metrics, containerPort: {{ include "sluice.port" "metrics" }}}
            {{- if $hasKubeletApi }}
            - {name: kubelet, containerPort: {{ include "sluice.port" "kubelet" }}}
            {{- end }}
          # A kubelet's gRPC probe has no TLS. The main port opens once the service can work, and
          # metrics are served from the start, so waiting for Postgres restarts nothing.
          readinessProbe:
            tcpSocket: {port: main}
            periodSeconds: 5
          livenessProbe:
            httpGet: {port: metrics, path: /metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          # Its ports close on SIGTERM, so its Service must have dropped it by then.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext: {{- include "sluice.restricted" $ | nindent 12 }}
          volumeMounts:
            {{- range keys $secrets | sortAlpha | concat (list "config") }}
            - {name: {{ . }}, mountPath: /etc/sluice/{{ . }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: sluice-{{ $service }}}
        {{- range $name, $secret := $secrets }}
        - name: {{ $name }}
          secret: {{ toJson $secret }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: {{ $values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "sluice.selector" $service | nindent 6 }}
{{- end }}
