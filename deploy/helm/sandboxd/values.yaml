# docs/cluster.md has the set-up. The chart makes no Secret: it only names yours.

image:
  # Required. Build it from deploy/Containerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 3

database:
  # Required, and without a password: postgres://USER@HOST/NAME?sslmode=verify-full
  url: ""
  # A Secret that has the password under `passwordKey`.
  passwordSecret: ""
  passwordKey: password

artifacts:
  # Required: s3://BUCKET or s3://BUCKET/PREFIX
  url: ""
  # A Secret whose keys become variables: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  credentialsSecret: ""

# Required. A kubernetes.io/tls Secret for the names by which clients reach the Service.
tlsSecret: ""

# Where people and MCP clients reach the Service, such as https://sandboxd.example.org:8443. Each opens its port.
consoleUrl: ""
mcpUrl: ""
# The same for links. The certificate and DNS must also cover every name one level below its host.
linksUrl: ""
# Opens the port for programs that use E2B's SDKs.
e2b: false

cluster:
  lease: 30s
  # Must cover a pod's replacement, with pulling its image and moving its volume.
  restartGrace: 5m

# More keys of [storage], such as `min_free: 5GiB`.
storage: {}

# The rest of sandboxd.toml: any tables but [server], [cluster] and [storage]. A change restarts the nodes in turn.
config: ""

# Secrets with their keys, such as `git: [token]`. Each is a file that `config` can name, here as secrets/git/token.
fileSecrets: {}

# Variables that are no secret, such as AWS_REGION, AWS_ENDPOINT or SANDBOXD_LOG.
env: {}

# How long a stopping pod waits for its running commands.
drainSeconds: 300

# Each node's workspaces, images and command output. It must be a block volume or a local disk, and not NFS.
volume:
  size: 100Gi
  storageClass: ""

service:
  type: ClusterIP
  annotations: {}

# For a cluster whose pods have IPv6 addresses first.
ipv6: false

# The sandboxes count against these.
resources:
  requests:
    cpu: "2"
    memory: 4Gi

maxUnavailable: 1

# For workload identity, in place of `credentialsSecret`. The daemon needs no right in Kubernetes.
serviceAccountName: ""

podAnnotations: {}
nodeSelector: {}
tolerations: []
