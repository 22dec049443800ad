{{- /*
Helm never upgrades what is in a chart's crds/. These are upgraded, unless somebody else installed
them, and outlast the release, since deleting a CRD deletes all its objects.
*/}}
{{- $wanted := dict
  "queues" true
  "fluxjobs" .Values.crds.fluxJobs
  "pytorchjobs" .Values.training.enabled
  "tfjobs" .Values.training.enabled }}
{{- range $file, $isWanted := $wanted }}
{{- if $isWanted }}
{{- $crd := include "sluice.adopt" (list $ "crd" (printf "files/crds/%s.yaml" $file | $.Files.Get)) | fromJson }}
{{- $found := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $marks := dig "metadata" "annotations" dict $found }}
{{- $isOurs := and (eq (get $marks "meta.helm.sh/release-name") $.Release.Name) (eq (get $marks "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- if or $isOurs (not $found) }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
