apiVersion: v2
name: colo
description: Lets batch pods use what a node's online services leave idle
type: application
version: 0.1.0
appVersion: 0.1.0
# ValidatingAdmissionPolicy, and the node's name in a pod's token.
kubeVersion: ">=1.30.0-0"
