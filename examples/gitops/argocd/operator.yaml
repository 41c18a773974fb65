apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: kubecollective, namespace: argocd}
spec:
  project: default
  destination: {name: in-cluster, namespace: kubecollective-system}
  source:
    repoURL: https://git.example/ml/kubecollective.git
    targetRevision: main
    path: charts/kubecollective
    helm:
      valuesObject:
        image: {repository: registry.example/ml/kubecollective-operator}
        workerImage: registry.example/ml/kubecollective-worker:0.1.0-cpu
        gpuWorkerImage: registry.example/ml/kubecollective-worker:0.1.0-cuda
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
