apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cluster.yaml]
images:
  - name: bigkrr
    newName: registry.example.com/bigkrr # Where you pushed ../compose/Dockerfile's image.
