apiVersion: v2
name: sandboxd
description: A cluster of sandboxd nodes, on a PostgreSQL database and an S3 bucket that you provide
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
