{{- $ours := include "taintsync.kinds" . | fromJsonArray }}
{{- $theirs := include "taintsync.clusterAPIKinds" . | fromJsonArray }}
# For `taintsync plan`, `status` and `explain`. Nobody is bound to it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-read-only
rules:
  - {apiGroups: [taintsync.dev], resources: {{ toJson $ours }}, verbs: [get, list, watch]}
  - apiGroups: [""]
    resources: [nodes, pods, replicationcontrollers, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch]
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list, watch]}
  # To report whether the controller is running.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  # To tell which taints are orphans.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  {{- include "taintsync.crdRule" (dict "kinds" $ours "group" "taintsync.dev" "verbs" "get") | nindent 2 }}
  {{- if $theirs }}
  {{- include "taintsync.crdRule" (dict "kinds" $theirs "group" "cluster.x-k8s.io" "verbs" "get") | nindent 2 }}
  - {apiGroups: [cluster.x-k8s.io], resources: {{ toJson $theirs }}, verbs: [get, list, watch]}
  {{- end }}
{{- if .Values.api.install }}
---
# Kubernetes adds this to its role `view`, and so to `edit` and `admin`. None of them may write a declaration.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [taintsync.dev], resources: {{ toJson $ours }}, verbs: [get, list, watch]}
{{- end }}
