{{/*
A cluster has one Sluice, so names do not depend on the release's.
Templates that are about one component take (list $ COMPONENT).
*/}}

{{/* The services that run, separated by spaces. */}}
{{- define "sluice.services" -}}
webhook controller queue matcher
{{- if .Values.training.enabled }} training{{ end }}
{{- if .Values.dashboard.enabled }} dashboard{{ end }}
{{- end }}

{{/* The port on which a component does its work, by its name. */}}
{{- define "sluice.port" -}}
{{- get (dict
  "queue" 7400 "matcher" 7401 "controller" 7402 "webhook-health" 7403 "kubelet" 7405 "training" 7406
  "webhook" 7443 "dashboard" 7480 "metrics" 7490 "postgres" 5432) . }}
{{- end }}

{{- define "sluice.host" -}}
sluice-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "sluice.address" -}}
{{ include "sluice.host" . }}:{{ include "sluice.port" (last .) }}
{{- end }}

{{- define "sluice.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes the component alone. */}}
{{- define "sluice.selector" -}}
app.kubernetes.io/name: sluice
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "sluice.labels" -}}
{{- $ := first . -}}
{{ include "sluice.selector" (last .) }}
app.kubernetes.io/instance: {{ quote $.Release.Name }}
app.kubernetes.io/version: {{ quote $.Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* Takes (list $ COMPONENT), or (list $ COMPONENT SUFFIX) for a longer name. */}}
{{- define "sluice.metadata" -}}
name: sluice-{{ rest . | join "-" }}
namespace: {{ quote (first .).Release.Namespace }}
labels: {{- include "sluice.labels" (slice . 0 2) | nindent 2 }}
{{- end }}

{{/*
Takes (list $ COMPONENT YAML), and gives that object as JSON, labelled and moved to the release's
namespace. The objects in files/ are plain, since `sluice up` applies them too.
*/}}
{{- define "sluice.adopt" -}}
{{- $object := last . | fromYaml | toJson | replace "sluice-system" (first .).Release.Namespace | fromJson }}
{{- $_ := set $object.metadata "labels" (include "sluice.labels" (initial .) | fromYaml) }}
{{- toJson $object }}
{{- end }}

{{/*
The annotation of a Secret that the chart generates, and renders only while it is missing or wrong.
As a hook it is no part of the release, so no upgrade or rollback undoes a renewal or loses a password.
*/}}
{{- define "sluice.generated" -}}
helm.sh/hook: pre-install,pre-upgrade
{{- end }}

{{- define "sluice.podLabels" -}}
{{ merge (include "sluice.labels" . | fromYaml) (first .).Values.pods.labels | toYaml }}
{{- end }}

{{/* The part of a pod's spec that all share. */}}
{{- define "sluice.podSettings" -}}
enableServiceLinks: false
{{- range $field, $value := omit .Values.pods "labels" "annotations" }}
{{- with $value }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A container's securityContext, which meets the Pod Security level `restricted`. */}}
{{- define "sluice.restricted" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
