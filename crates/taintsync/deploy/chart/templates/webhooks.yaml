{{- if .Values.api.install }}
apiVersion: v1
kind: Service
metadata:
  {{- include "taintsync.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "taintsync.selector" . | nindent 4 }}
  ports:
    - {name: webhooks, port: 9443, targetPort: webhooks}
---
{{- if .Values.api.certManager }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "taintsync.metadata" . | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "taintsync.metadata" . | nindent 2 }}
spec:
  secretName: {{ .Release.Name }}-cert-manager
  dnsNames: [{{ .Release.Name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {name: {{ .Release.Name | quote }}}
{{- else }}
# The controller fills it, so an upgrade does not undo it. It is made here, since the right to create Secrets cannot
# be limited to one name.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-tls
  namespace: {{ .Release.Namespace | quote }}
{{- end }}
{{- end }}
