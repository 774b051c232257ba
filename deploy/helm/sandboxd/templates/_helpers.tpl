{{/* Short enough for the labels that a StatefulSet derives from it. */}}
{{- define "sandboxd.name" -}}
{{- ternary .Release.Name (printf "%s-sandboxd" .Release.Name) (contains "sandboxd" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "sandboxd.selector" -}}
app.kubernetes.io/name: sandboxd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sandboxd.labels" -}}
{{ include "sandboxd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The ports for clients, by name. */}}
{{- define "sandboxd.doors" -}}
grpc: 7443
{{- if .Values.consoleUrl }}
console: 8443
{{- end }}
{{- if .Values.mcpUrl }}
mcp: 8444
{{- end }}
{{- if .Values.linksUrl }}
links: 8445
{{- end }}
{{- if .Values.e2b }}
e2b: 8446
{{- end }}
{{- end }}

{{- define "sandboxd.config" -}}
{{- $any := ternary "[::]" "0.0.0.0" .Values.ipv6 -}}
{{- $database := required "database.url is required" .Values.database.url -}}
{{- if regexMatch "^[^/]*//[^/@]*:[^/@]*@|[?&]password=" $database -}}
{{- fail "database.url must hold no password; use database.passwordSecret" -}}
{{- end -}}
database = {{ quote $database }}

[server]
listen = "{{ $any }}:7443"
metrics = "{{ $any }}:9464"
tls_cert = "tls/tls.crt"
tls_key = "tls/tls.key"
{{- with .Values.consoleUrl }}
console = "{{ $any }}:8443"
console_url = {{ quote . }}
{{- end }}
{{- with .Values.mcpUrl }}
mcp = "{{ $any }}:8444"
mcp_url = {{ quote . }}
{{- end }}
{{- with .Values.linksUrl }}
links = "{{ $any }}:8445"
links_url = {{ quote . }}
{{- end }}
{{- if .Values.e2b }}
e2b = "{{ $any }}:8446"
{{- end }}

[cluster]
listen = "{{ $any }}:7444"
lease = {{ quote .Values.cluster.lease }}
restart_grace = {{ quote .Values.cluster.restartGrace }}

[storage]
artifacts = {{ required "artifacts.url is required" .Values.artifacts.url | quote }}
{{- range $key, $value := .Values.storage }}
{{ $key }} = {{ toJson $value }}
{{- end }}

{{ .Values.config }}
{{- end }}
