# Replicas with one GPU each. The image, the secrets and PostgreSQL are yours to supply: see
# docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: quantd
labels:
  - pairs: {app.kubernetes.io/name: quantd}
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - scaling.yaml
  - network-policy.yaml
images:
  - {name: quantd, newTag: 0.2.0}
