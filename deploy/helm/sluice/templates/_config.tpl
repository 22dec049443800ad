{{/* Takes (list $ PORT-NAME). */}}
{{- define "sluice.listen" -}}
{{ eq (first .).Values.ipFamily "IPv6" | ternary "[::]" "0.0.0.0" }}:{{ include "sluice.port" (last .) }}
{{- end }}

{{/* Not empty unless a proxy checks who asks. */}}
{{- define "sluice.dashboardHasPassword" -}}
{{- if not (dig "dashboard" "proxy_authenticates" false .Values.config) -}}
true
{{- else if not (and .Values.networkPolicy.enabled .Values.networkPolicy.dashboardFrom) }}
{{- fail "config.dashboard.proxy_authenticates would show every job to every pod: name the proxy in networkPolicy.dashboardFrom, with networkPolicy.enabled" }}
{{- end }}
{{- end }}

{{/* Not empty if the controller serves the API server the logs of pods on Slurm. */}}
{{- define "sluice.servesKubeletApi" -}}
{{- if and .Values.slurm.bridge .Values.slurm.kubeletClientCa }}true{{ end }}
{{- end }}

{{/* The keys of a service's own section that the chart decides. */}}
{{- define "sluice.wiring" -}}
{{- $ := first . }}
{{- $service := last . -}}
listen: {{ include "sluice.listen" (list $ (eq $service "webhook" | ternary "webhook-health" $service)) | quote }}
{{- if has $service (list "webhook" "controller" "matcher") }}
queue: {{ include "sluice.address" (list $ "queue") }}
{{- end }}
{{- if has $service (list "controller" "training") }}
namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- if eq $service "webhook" }}
admission_listen: {{ include "sluice.listen" . | quote }}
controller_user: system:serviceaccount:{{ $.Release.Namespace }}:sluice-controller
{{- else if eq $service "controller" }}
cluster: {{ quote $.Values.clusterName }}
{{- with $.Values.slurm.bridge }}
slurm_bridge: {{ quote . }}
{{- end }}
{{- if include "sluice.servesKubeletApi" $ }}
kubelet_listen: {{ include "sluice.listen" (list $ "kubelet") | quote }}
kubelet_client_ca: /etc/sluice/config/kubelet-client-ca.crt
{{- end }}
{{- else if eq $service "queue" }}
home_cluster: {{ quote $.Values.clusterName }}
controller: {{ include "sluice.address" (list $ "controller") }}
matcher: {{ include "sluice.address" (list $ "matcher") }}
{{- else if and (eq $service "dashboard") (include "sluice.dashboardHasPassword" $) }}
password_file: /etc/sluice/password/password
{{- end }}
{{- end }}

{{/* A service's ConfigMap's data. It has no other's section, so a change restarts only those concerned. */}}
{{- define "sluice.config" -}}
{{- $ := first . }}
{{- $service := last . }}
{{- $chart := dict
  $service (include "sluice.wiring" . | fromYaml)
  "telemetry" (dict "metrics_listen" (include "sluice.listen" (list $ "metrics"))) }}
{{- if ne $service "dashboard" }}
{{- $_ := set $chart "tls" (dict "ca" "/etc/sluice/tls/ca.crt" "cert" "/etc/sluice/tls/tls.crt" "key" "/etc/sluice/tls/tls.key") }}
{{- end }}
{{- $yours := pick $.Values.config "log" "telemetry" $service | deepCopy -}}
sluice.yaml: | {{- mergeOverwrite $yours $chart | toYaml | nindent 2 }}
{{- if and (eq $service "controller") (include "sluice.servesKubeletApi" $) }}
kubelet-client-ca.crt: {{ quote $.Values.slurm.kubeletClientCa }}
{{- end }}
{{- end }}
