apiVersion: v2
name: dsh-egress
description: An egress-controlling forward proxy for DeepSeek Harness, as a gateway or a sidecar
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
