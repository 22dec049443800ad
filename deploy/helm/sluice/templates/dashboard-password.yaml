{{- if and .Values.dashboard.enabled (include "sluice.dashboardHasPassword" .) (not .Values.dashboard.passwordSecret) }}
{{- if not (lookup "v1" "Secret" .Release.Namespace "sluice-dashboard") }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "sluice.metadata" (list $ "dashboard") | nindent 2 }}
  annotations: {{- include "sluice.generated" $ | nindent 4 }}
data:
  password: {{ randAlphaNum 32 | b64enc }}
{{- end }}
{{- end }}
