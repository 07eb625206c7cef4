apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, job.yaml]
configMapGenerator:
  - name: dsh-egress-rules
    files: [rules.nft]
# Point these at your registry.
images:
  - {name: dsh-egress, newTag: 0.1.0}
  - {name: dsh-egress-rules, newTag: 0.1.0}
  - {name: dsh, newTag: 0.1.0-rc.8}
