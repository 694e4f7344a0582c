{{- $mode := .Values.clusterAPI }}
{{- $workload := or .Values.workloadClusters (ne $mode "off") }}
{{- $trusted := include "taintsync.trusted" . }}
{{- $local := and (ne $mode "instead") (eq (.Values.watchNamespace | default $trusted) $trusted) }}
{{- $ownCertificate := and .Values.api.install (not .Values.api.certManager) }}
{{- $ours := include "taintsync.kinds" . | fromJsonArray }}
{{- $theirs := include "taintsync.clusterAPIKinds" . | fromJsonArray }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "taintsync.metadata" . | nindent 2 }}
---
# What is cluster-wide whatever is watched.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name | quote }}
rules:
  {{- if $local }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # A drain reads whether an evicted Pod would be recreated, and where it could be scheduled. Replicas of 0.2
  # use `get` for that, and still run during an upgrade.
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [get, list, watch]}
  - apiGroups: [""]
    resources: [replicationcontrollers, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch]
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  {{- end }}
  # To tell the deletion of a namespace or a CRD from that of the declarations in it.
  - apiGroups: [""]
    resources: [namespaces]
    {{- if or .Values.watchNamespace (not $workload) }}
    resourceNames: [{{ .Values.watchNamespace | default $trusted | quote }}]
    {{- end }}
    verbs: [get]
  {{- $verbs := ternary "get, list, watch, patch" "get" $ownCertificate }}
  {{- include "taintsync.crdRule" (dict "kinds" $ours "group" "taintsync.dev" "verbs" $verbs) | nindent 2 }}
  {{- if $theirs }}
  {{- include "taintsync.crdRule" (dict "kinds" $theirs "group" "cluster.x-k8s.io" "verbs" "get") | nindent 2 }}
  {{- end }}
  {{- if $ownCertificate }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [taintsync]
    verbs: [get, list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name | quote }}}
{{ include "taintsync.binding" . }}
---
# What is needed in the watched namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-declarations
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if ne $mode "instead" }}
  # The patch labels a workload cluster's declarations for `clusterctl move`.
  - {apiGroups: [taintsync.dev], resources: {{ toJson $ours }}, verbs: [list, watch{{ if $workload }}, patch{{ end }}]}
  - apiGroups: [taintsync.dev]
    resources: [machines/status, machinesets/status, machinedeployments/status, machinepools/status]
    verbs: [patch]
  {{- end }}
  {{- if $workload }}
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
  {{- end }}
  {{- if $theirs }}
  - {apiGroups: [cluster.x-k8s.io], resources: {{ toJson $theirs }}, verbs: [list, watch]}
  {{- end }}
  {{- if eq $mode "instead" }}
  - apiGroups: [cluster.x-k8s.io]
    resources:
      [machines, machinesets, machines/status, machinesets/status, machinedeployments/status, machinepools/status]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if .Values.watchNamespace }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ .Release.Name }}-declarations
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-declarations}
{{ include "taintsync.binding" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "taintsync.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ .Release.Name | quote }}]
    verbs: [get, update]
  {{- if $ownCertificate }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ .Release.Name }}-tls], verbs: [get, list, watch, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "taintsync.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name | quote }}}
{{ include "taintsync.binding" . }}
