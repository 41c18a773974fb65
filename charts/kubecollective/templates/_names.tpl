{{- define "kubecollective.name" -}}
{{- if contains "kubecollective" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ printf "%s-kubecollective" .Release.Name | trunc 63 }}
{{- end -}}
{{- end -}}

{{- define "kubecollective.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "kubecollective.selector" -}}
app.kubernetes.io/name: kubecollective
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kubecollective.labels" -}}
{{ include "kubecollective.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "kubecollective.monitoringLabels" -}}
{{ merge (include "kubecollective.labels" . | fromYaml) .Values.monitoring.labels | toYaml }}
{{- end -}}
