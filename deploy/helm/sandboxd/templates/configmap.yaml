apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sandboxd.name" . }}
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
data:
  sandboxd.toml: | {{- include "sandboxd.config" . | nindent 4 }}
