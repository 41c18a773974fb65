apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: groups, namespace: argocd}
spec:
  project: default
  destination: {name: in-cluster, namespace: training}
  source:
    repoURL: https://git.example/ml/kubecollective.git
    targetRevision: main
    path: examples/gitops/groups/production
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions:
    - CreateNamespace=true
    # With the default, foreground, the pods would go before the communicators are destroyed.
    - PrunePropagationPolicy=background
    retry: {limit: 10} # the first attempt may come before the CRD
