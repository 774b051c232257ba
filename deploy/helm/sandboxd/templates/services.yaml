apiVersion: v1
kind: Service
metadata:
  name: {{ include "sandboxd.name" . }}
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "sandboxd.selector" . | nindent 4 }}
  ports:
    {{- range $name, $port := include "sandboxd.doors" . | fromYaml }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
---
# Names each pod, draining or not, for its metrics. The nodes find each other through the database.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sandboxd.name" . }}-nodes
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "sandboxd.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
