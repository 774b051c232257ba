apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "sandboxd.name" . }}
  labels: {{- include "sandboxd.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ include "sandboxd.name" . }}-nodes
  # No node waits for another to start. Updates still go one at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "sandboxd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sandboxd.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "sandboxd.config" . | sha256sum | quote }}
        {{- range $key, $value := .Values.podAnnotations }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
    spec:
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # After the drain, the daemon suspends its sessions and tells the cluster to wait for it.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 60 }}
      imagePullSecrets:
        {{- range .Values.image.pullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "sandboxd.selector" . | nindent 14 }}
      containers:
        - name: sandboxd
          image: "{{ required "image.repository is required" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --json
            - --config=/etc/sandboxd/sandboxd.toml
            - --advertise={{ ternary "[$(POD_IP)]" "$(POD_IP)" .Values.ipv6 }}:7444
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- with .Values.database.passwordSecret }}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.database.passwordKey }}}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          {{- with .Values.artifacts.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            {{- range $name, $port := include "sandboxd.doors" . | fromYaml }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
            - {name: cluster, containerPort: 7444}
            - {name: metrics, containerPort: 9464}
          securityContext:
            # Kubernetes has no narrower way to give a container loop devices and a writable cgroup.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          # A kubelet's gRPC probe speaks no TLS, so this asks the port for metrics. There is no liveness probe: a node
          # that waits for its database has no port open, and to kill it would only delay its return.
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          lifecycle:
            preStop:
              exec:
                command: [timeout, {{ max 1 .Values.drainSeconds | quote }}, sandboxd, drain]
          # The default is under /dev, which is the host's.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sandboxd}
            - {name: config, mountPath: /etc/sandboxd, readOnly: true}
            - {name: run, mountPath: /run/sandboxd}
            - {name: tmp, mountPath: /tmp}
            - {name: dev, mountPath: /dev}
            - {name: ext4, mountPath: /sys/fs/ext4}
            - {name: loop-queues, mountPath: /sys/devices/virtual/block}
      volumes:
        - name: config
          projected:
            defaultMode: 0400
            sources:
              - configMap: {name: {{ include "sandboxd.name" . }}}
              - secret:
                  name: {{ required "tlsSecret is required" .Values.tlsSecret | quote }}
                  items:
                    - {key: tls.crt, path: tls/tls.crt}
                    - {key: tls.key, path: tls/tls.key}
              {{- range $name, $keys := .Values.fileSecrets }}
              - secret:
                  name: {{ quote $name }}
                  items:
                    {{- range $keys }}
                    - {key: {{ quote . }}, path: {{ printf "secrets/%s/%s" $name . | quote }}}
                    {{- end }}
              {{- end }}
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        # For loop devices that are made after the container starts.
        - name: dev
          hostPath: {path: /dev, type: Directory}
        # The daemon bounds each disk through these. Before 2.0.4, containerd gives even a privileged pod a read-only /sys.
        - name: ext4
          hostPath: {path: /sys/fs/ext4, type: Directory}
        - name: loop-queues
          hostPath: {path: /sys/devices/virtual/block, type: Directory}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.volume.size }}
