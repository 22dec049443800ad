{{- /* Takes (list PORT-NAME PEERS). */}}
{{- define "sluice.admit" -}}
- ports: [{port: {{ include "sluice.port" (first .) }}}]
  {{- with last . }}
  from: {{ toJson . }}
  {{- end }}
{{- end }}

{{- /* Takes a list of components, and gives their pods as peers, in YAML. */}}
{{- define "sluice.peers" -}}
{{- range . }}
- podSelector:
    matchLabels: {{- include "sluice.selector" . | nindent 6 }}
{{- end }}
{{- end }}

{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $policy := . }}
{{- $queues := include "sluice.peers" (list "queue") | fromYamlArray }}
{{- $components := include "sluice.services" $ | splitList " " }}
{{- if not $.Values.postgres.existingSecret }}
{{- $components = append $components "postgres" }}
{{- end }}
{{- range $components }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sluice.metadata" (list $ .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sluice.selector" . | nindent 6 }}
  # Where services connect to (the API server, DNS, Postgres, a collector) differs by cluster.
  policyTypes: [Ingress{{ if eq . "postgres" }}, Egress{{ end }}]
  ingress:
    {{- if eq . "webhook" }}
    {{- include "sluice.admit" (list . $policy.apiServerFrom) | nindent 4 }}
    {{- else if eq . "queue" }}
    {{- include "sluice.admit" (list . (include "sluice.peers" (list "webhook" "controller" "matcher") | fromYamlArray)) | nindent 4 }}
    {{- include "sluice.admit" (list . $policy.apiFrom) | nindent 4 }}
    {{- else if has . (list "controller" "matcher") }}
    {{- include "sluice.admit" (list . $queues) | nindent 4 }}
    {{- else if eq . "dashboard" }}
    {{- include "sluice.admit" (list . $policy.dashboardFrom) | nindent 4 }}
    {{- end }}
    {{- if and (eq . "controller") (include "sluice.servesKubeletApi" $) }}
    {{- include "sluice.admit" (list "kubelet" $policy.apiServerFrom) | nindent 4 }}
    {{- end }}
    {{- if eq . "postgres" }}
    {{- include "sluice.admit" (list . (include "sluice.peers" (list "queue" "dashboard") | fromYamlArray)) | nindent 4 }}
    {{- else }}
    {{- include "sluice.admit" (list "metrics" $policy.metricsFrom) | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
