{{- range $service := without (include "sluice.services" . | splitList " ") "training" }}
{{- $exposure := (get $.Values $service).service | default dict }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sluice.metadata" (list $ $service) | nindent 2 }}
  {{- with $exposure.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $exposure.type | default "ClusterIP" }}
  selector: {{- include "sluice.selector" $service | nindent 4 }}
  ports:
    - name: main
      port: {{ eq $service "webhook" | ternary 443 (include "sluice.port" $service) }}
      targetPort: main
{{- end }}
