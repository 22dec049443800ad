{{- /* Without cert-manager. The webhook's rules are here too, since only this file knows a new authority. */}}
{{- if not .Values.certificates.certManager.enabled }}
{{- $authority := "" }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace "sluice-authority").data | default dict }}
{{- with $kept }}
{{- $authority = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
{{- $authority = genCA "Sluice" 3650 }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "sluice.metadata" (list $ "authority") | nindent 2 }}
  annotations: {{- include "sluice.generated" $ | nindent 4 }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $authority.Cert }}
  tls.key: {{ b64enc $authority.Key }}
{{- end }}
{{- /* While one authority replaces another, an administrator lists both under ca.crt. */}}
{{- $bundle := get $kept "ca.crt" | default (b64enc $authority.Cert) }}

{{- range $service, $names := include "sluice.dnsNames" . | fromYaml }}
{{- $found := lookup "v1" "Secret" $.Release.Namespace (printf "sluice-%s-tls" $service) }}
{{- $hasNames := eq (dig "metadata" "annotations" "sluice.dev/dns-names" "" $found) (join "," $names) }}
{{- if not (and $hasNames (eq (dig "data" "ca.crt" "" $found) $bundle)) }}
{{- $issued := genSignedCert (first $names) nil $names (int $.Values.certificates.lifetimeDays) $authority }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "sluice.metadata" (list $ $service "tls") | nindent 2 }}
  annotations:
    {{- include "sluice.generated" $ | nindent 4 }}
    sluice.dev/dns-names: {{ join "," $names | quote }}
type: kubernetes.io/tls
data:
  ca.crt: {{ $bundle }}
  tls.crt: {{ b64enc $issued.Cert }}
  tls.key: {{ b64enc $issued.Key }}
{{- end }}
{{- end }}
---
{{ include "sluice.webhookRules" (list $ $bundle) }}
{{- end }}
