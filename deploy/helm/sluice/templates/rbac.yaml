{{- $wanted := dict
  "roles" true
  "webhook" true
  "controller" true
  "controller-kuscia" .Values.kuscia.enabled
  "controller-slurm" .Values.slurm.bridge
  "training" .Values.training.enabled
  "training-gangs" (and .Values.training.enabled (ne (dig "training" "gang" "none" .Values.config) "none")) }}
{{- range $file, $isWanted := $wanted }}
{{- if $isWanted }}
{{- range printf "files/rbac/%s.yaml" $file | $.Files.Get | splitList "\n---" }}
---
{{ include "sluice.adopt" (list $ (splitList "-" $file | first) .) | fromJson | toYaml }}
{{- end }}
{{- end }}
{{- end }}
