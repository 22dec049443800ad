{{- if .Values.certificates.certManager.enabled }}
{{- $issuer := .Values.certificates.certManager.issuerRef }}
{{- if not $issuer }}
{{- $issuer = dict "name" "sluice-authority" }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "sluice.metadata" (list $ "authority" "root") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "sluice.metadata" (list $ "authority") | nindent 2 }}
spec:
  secretName: sluice-authority
  isCA: true
  commonName: Sluice
  duration: 87600h
  # With the same key, certificates from before and after a renewal trust each other.
  privateKey: {rotationPolicy: Never}
  issuerRef: {name: sluice-authority-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "sluice.metadata" (list $ "authority") | nindent 2 }}
spec:
  ca: {secretName: sluice-authority}
{{- end }}

{{- range $service, $names := include "sluice.dnsNames" . | fromYaml }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "sluice.metadata" (list $ $service) | nindent 2 }}
spec:
  secretName: sluice-{{ $service }}-tls
  secretTemplate:
    labels: {{- include "sluice.selector" $service | nindent 6 }}
  commonName: {{ first $names }}
  dnsNames: {{ toJson $names }}
  usages: [digital signature, server auth, client auth]
  duration: {{ mul $.Values.certificates.lifetimeDays 24 }}h
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {{ toJson $issuer }}
{{- end }}
---
{{ include "sluice.webhookRules" (list $ "") }}
{{- end }}
