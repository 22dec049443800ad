{{- if .Values.slurm.bridge }}
{{- range .Files.Get "files/slurm-policy.yaml" | splitList "\n---" }}
---
{{ include "sluice.adopt" (list $ "controller" .) | fromJson | toYaml }}
{{- end }}
{{- end }}
