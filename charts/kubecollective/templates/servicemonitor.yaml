{{- if .Values.monitoring.serviceMonitor -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kubecollective.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kubecollective.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A replica that is not ready has the most to tell.
  publishNotReadyAddresses: true
  selector: {{- include "kubecollective.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kubecollective.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kubecollective.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kubecollective.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics}
{{- end }}
