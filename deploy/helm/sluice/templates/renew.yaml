{{- if not .Values.certificates.certManager.enabled }}
{{- $it := list $ "renew" }}
{{- $secrets := list }}
{{- range include "sluice.dnsNames" . | fromYaml | keys | sortAlpha }}
{{- $secrets = append $secrets (printf "sluice-%s-tls" .) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [sluice-authority]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson $secrets }}
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sluice-renew}
subjects:
  - {kind: ServiceAccount, name: sluice-renew, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "sluice.metadata" $it | nindent 2 }}
spec:
  schedule: "17 * * * *"
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    metadata:
      labels: {{- include "sluice.labels" $it | nindent 8 }}
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels: {{- include "sluice.podLabels" $it | nindent 12 }}
          annotations: {{ toJson .Values.pods.annotations }}
        spec:
          {{- include "sluice.podSettings" $ | nindent 10 }}
          serviceAccountName: sluice-renew
          automountServiceAccountToken: true
          restartPolicy: Never
          containers:
            - name: renew
              image: {{ include "sluice.image" $ | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              args:
                - renew
                - --namespace={{ .Release.Namespace }}
                - --authority=sluice-authority
                - --lifetime={{ .Values.certificates.lifetimeDays }}d
                {{- toYaml $secrets | nindent 16 }}
              terminationMessagePolicy: FallbackToLogsOnError
              resources:
                requests: {cpu: 10m, memory: 32Mi}
                limits: {memory: 128Mi}
              securityContext: {{- include "sluice.restricted" $ | nindent 16 }}
{{- end }}
