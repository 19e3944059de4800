apiVersion: v2
name: llama-gateway
description: Pools of llama.cpp servers behind stateless fronts.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
