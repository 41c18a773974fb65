# The ranks must be able to import the actor's class. It usually is in the image; here it comes
# from a ConfigMap, so that nothing has to be built:
#
#   kubectl apply -k examples/actor
#   python examples/actor/client.py
apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata:
  name: tally
spec:
  env:
    - {name: PYTHONPATH, value: /app}
  workers:
    - replicas: 2
      actor: tally:Tally
      template:
        spec:
          containers:
            - name: worker
              volumeMounts:
                - {name: code, mountPath: /app}
          volumes:
            - name: code
              configMap: {name: tally}
