apiVersion: v2
name: kvstore
description: The node service of kvstore, a tiered KV cache for LLM inference.
type: application
version: 0.2.0
appVersion: "0.2.0"
# Sidecar containers are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
