{{/* The DNS names in the certificate of each service that has one. */}}
{{- define "sluice.dnsNames" -}}
webhook: [webhook.sluice.internal, {{ include "sluice.host" (list . "webhook") }}]
controller: [controller.sluice.internal, {{ .Values.clusterName }}.controller.sluice.internal]
matcher: [matcher.sluice.internal]
queue:
  - queue.sluice.internal
  - {{ include "sluice.host" (list . "queue") }}
  # For `kubectl port-forward`.
  - localhost
  {{- range .Values.queue.hosts }}
  - {{ quote . }}
  {{- end }}
{{- if .Values.training.enabled }}
training: [training.sluice.internal]
{{- end }}
{{- if .Values.slurm.bridge }}
slurm-bridge: [slurm-bridge.sluice.internal]
{{- end }}
{{- end }}

{{/* Takes (list $ CA-BUNDLE). Without a bundle, cert-manager injects one. */}}
{{- define "sluice.webhookRules" -}}
{{- $ := first . }}
{{- $rules := include "sluice.adopt" (list $ "webhook" ($.Files.Get "files/webhook-rules.yaml")) | fromJson }}
{{- with $bundle := last . }}
{{- range $rules.webhooks }}
{{- $_ := set .clientConfig "caBundle" $bundle }}
{{- end }}
{{- else }}
{{- $_ := set $rules.metadata "annotations" (dict "cert-manager.io/inject-ca-from" (printf "%s/sluice-webhook" $.Release.Namespace)) }}
{{- end }}
{{- toYaml $rules }}
{{- end }}
