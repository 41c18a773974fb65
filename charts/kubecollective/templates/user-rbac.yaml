{{- if .Values.clusterRoles -}}
# See groups and their status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kubecollective.name" . }}-view
  labels:
    {{- include "kubecollective.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [kubecollective.io]
    resources: [collectivegroups, collectivegroups/status]
    verbs: [get, list, watch]
---
# Make groups and run code on them. Only the operator writes status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kubecollective.name" . }}-edit
  labels:
    {{- include "kubecollective.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [kubecollective.io]
    resources: [collectivegroups]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [kubecollective.io]
    resources: [collectivegroups/scale]
    verbs: [get, update, patch]
  # A client reads the group's token and connects to its head pod. Kubernetes' own edit role
  # has all of these already, so aggregation widens nothing.
  - apiGroups: [""]
    resources: [secrets, pods/log]
    verbs: [get]
  # `kubectl collective submit` keeps a job's code in Secrets, which go with their group.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
{{- end }}
