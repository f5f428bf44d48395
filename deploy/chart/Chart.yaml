apiVersion: v2
name: sandfleet
description: Warm sandboxes for AI agents, claimed over NATS
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
