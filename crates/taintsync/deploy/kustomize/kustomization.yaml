# The namespace is left out, so that `kubectl delete` does not take the declarations in it along:
#   kubectl create namespace taintsync
resources:
  - crds.yaml
  - install.yaml
images:
  - name: YOUR-IMAGE
    newName: YOUR-IMAGE # the repository that you pushed to
