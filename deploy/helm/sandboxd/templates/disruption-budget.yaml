apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "sandboxd.name" . }}
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  selector:
    matchLabels: {{- include "sandboxd.selector" . | nindent 6 }}
