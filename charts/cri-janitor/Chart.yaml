apiVersion: v2
name: cri-janitor
description: Frees Kubernetes pods that stick in Terminating, without losing data
version: 0.2.0
appVersion: 0.2.0
