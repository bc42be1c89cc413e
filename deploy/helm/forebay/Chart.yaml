apiVersion: v2
name: forebay
description: An LLM server on Ray Serve and vLLM whose streams outlive their replica. It needs the KubeRay 1.7 operator.
type: application
version: 0.1.0
appVersion: 0.1.0
annotations:
  rayVersion: 2.61.0 # the one in the image
