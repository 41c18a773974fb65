{{- if .Values.crd.install }}
# Generated from sdk/kubecollective/api by `python -m hack.crd`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: collectivegroups.kubecollective.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false
spec:
  group: kubecollective.io
  scope: Namespaced
  names:
    kind: CollectiveGroup
    plural: collectivegroups
    singular: collectivegroup
    shortNames:
    - cg
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Ready
      type: integer
      jsonPath: .status.readyRanks
    - name: Ranks
      type: integer
      jsonPath: .status.worldSize
    - name: Backend
      type: string
      jsonPath: .status.backend
    - name: Epoch
      type: integer
      jsonPath: .status.epoch
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Goodput%
      type: integer
      jsonPath: .status.progress.goodputPercent
    - name: Straggler
      type: integer
      jsonPath: .status.progress.straggler.rank
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A set of ranks that share a live communicator. It is Ready when every rank has joined and a test collective has returned the right values.
        type: object
        required:
        - spec
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: 'metadata.name becomes a label value on the pods: shorten it to 63 characters'
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            required:
            - workers
            type: object
            description: The desired state of the group.
            properties:
              backend:
                enum:
                - nccl
                - gloo
                - ray
                type: string
                description: The communication backend of the collectives. Defaults to `nccl` for a role with GPUs, and to `gloo` for one without.
              image:
                maxLength: 1024
                type: string
                description: 'The image of every pod: any that has `ray[default]` and `torch`. Defaults to the worker image that the operator was installed with.'
                x-kubernetes-validations:
                - rule: self.matches('^[!-~]+$')
                  message: must be an image reference without spaces, or be left out for the default image
              imagePullSecrets:
                description: Secrets in the group's namespace with which every pod, the head too, pulls its images.
                items:
                  properties: {name: {type: string, default: ''}}
                  type: object
                  x-kubernetes-map-type: atomic
                type: array
              env:
                description: Environment variables for every rank, as in a container.
                items:
                  properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}
                  required: [name]
                  type: object
                type: array
              envFrom:
                description: Secrets and ConfigMaps whose keys become variables of every rank, as in a container.
                items:
                  properties: {configMapRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}, prefix: {type: string}, secretRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}}
                  type: object
                type: array
              code:
                required:
                - secrets
                type: object
                description: The folder that `kubectl collective submit` has sent. Every pod but the head unpacks it, and has it as its working folder. Leave it out of a manifest.
                properties:
                  secrets:
                    description: Secrets in the group's namespace. Their keys `part`, joined in this order, are a tar.gz archive of the folder.
                    items:
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$')
                        message: must be the name of a Secret
                    maxItems: 16
                    minItems: 1
                    type: array
              packages:
                description: pip requirements, such as `einops==0.8.1`, that are installed for every rank on top of the image. A change needs no new pods. CPU pods do not get them.
                items:
                  maxLength: 400
                  type: string
                  x-kubernetes-validations:
                  - rule: self.matches('^[A-Za-z0-9][-A-Za-z0-9_.]* *([(<>=!~;@[][ -~]*)?$')
                    message: must be a pip requirement, such as einops==0.8.1 or name @ URL, and no option
                  - rule: '!self.matches(''(?i)https?://[^/]*@|://[^/]*:[^/]*@|://[^ ]*[?$]'')'
                    message: 'its URL would show in the status, so it may have no credentials, query or variable: use a netrc file, or an index from a Secret'
                maxItems: 200
                type: array
              workers:
                description: The group's roles. Each is one `torch.distributed` world with its own ranks.
                items:
                  type: object
                  properties:
                    role:
                      description: The role's name, unique in the group. Its pods carry it in the label `kubecollective.io/role`.
                      maxLength: 63
                      type: string
                      default: worker
                      x-kubernetes-validations:
                      - rule: self.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')
                        message: must be at most 50 lower-case letters, digits or '-', start with a letter, and not end with '-'
                      - rule: '!(self in [''head'', ''headgroup''])'
                        message: 'head and headgroup name the head pod: choose another role'
                    replicas:
                      description: The number of pods that hold ranks. Changing it resizes the role in place if the role is elastic, or if the group has several roles and none with a `command`. Otherwise, and always in a Kueue queue, it replaces all of the group's pods.
                      maximum: 4096
                      minimum: 1
                      type: integer
                      default: 1
                    minReplicas:
                      maximum: 4096
                      minimum: 1
                      type: integer
                      description: 'Makes the role elastic: it starts and goes on with as few pods as this, and grows back to `replicas` when there are more. Each change of size restarts its ranks.'
                    replicaStep:
                      description: An elastic role's sizes are `minReplicas` plus a multiple of this. `replicas` must be one of them.
                      maximum: 4096
                      minimum: 1
                      type: integer
                      default: 1
                    spares:
                      description: Further pods that wait outside the world, each checked and with its GPUs. One takes over the ranks of a pod that is lost, and is then itself replaced. The group is Ready without them.
                      maximum: 64
                      minimum: 0
                      type: integer
                      default: 0
                    ranksPerPod:
                      maximum: 4096
                      minimum: 1
                      type: integer
                      description: Ranks in each pod. Defaults to `gpu.count`, or to 1 without GPUs.
                    gpu:
                      type: object
                      description: The GPUs of each pod. Without it, a limit on `nvidia.com/gpu` or `amd.com/gpu` in the template's `worker` container counts as `gpu.count`. With neither, the role runs on CPUs.
                      properties:
                        count:
                          description: GPUs in each pod.
                          maximum: 4096
                          minimum: 1
                          type: integer
                          default: 1
                        product:
                          maxLength: 63
                          type: string
                          description: Run only on nodes whose `nvidia.com/gpu.product` label has this value, such as `NVIDIA-H100-80GB-HBM3`. With a `resourceName` of AMD's, the label is `amd.com/gpu.product-name`.
                          x-kubernetes-validations:
                          - rule: self.matches('^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$')
                            message: 'must be the value of the nodes'' nvidia.com/gpu.product label, such as NVIDIA-H100-80GB-HBM3: at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'
                        resourceName:
                          description: The name of the extended resource that the nodes advertise for these GPUs, such as `amd.com/gpu`. The pods tolerate the taint of this name.
                          maxLength: 317
                          type: string
                          default: nvidia.com/gpu
                          x-kubernetes-validations:
                          - rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$')
                            message: must be an extended resource with its domain, such as nvidia.com/gpu
                        claimTemplate:
                          maxLength: 253
                          type: string
                          description: A ResourceClaimTemplate in the group's namespace that asks for `count` GPUs. Each pod gets a claim from it, in place of the extended resource.
                          x-kubernetes-validations:
                          - rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$')
                            message: must be the name of a ResourceClaimTemplate
                    nodeSelector:
                      additionalProperties:
                        maxLength: 63
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                          message: 'must be a label value: at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'
                      description: Labels that a node must have to run this role's pods.
                      maxProperties: 64
                      type: object
                      x-kubernetes-validations:
                      - rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') && !key.matches('^[^/]{254,}/.*$'))
                        message: 'each key must be a label key: an optional lower-case domain and ''/'', then at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'
                    tolerations:
                      description: Tolerations, as in a pod. The one for the GPU taint is added for you.
                      items:
                        properties: {effect: {type: string}, key: {type: string}, operator: {type: string}, tolerationSeconds: {format: int64, type: integer}, value: {type: string}}
                        type: object
                      type: array
                    resources:
                      description: 'Requests and limits of the container that all of a pod''s ranks share. Ask for GPUs with `gpu`. Write a fraction as a string: `500m` or `"0.5"`.'
                      properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object, x-kubernetes-validations: [{rule: '!(''nvidia.com/gpu'' in self)', message: 'ranks are bound only to GPUs asked for with gpu.count: move nvidia.com/gpu there'}]}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object, x-kubernetes-validations: [{rule: '!(''nvidia.com/gpu'' in self)', message: 'ranks are bound only to GPUs asked for with gpu.count: move nvidia.com/gpu there'}]}}
                      type: object
                    command:
                      items:
                        type: string
                      type: array
                      description: 'Makes the role a job: this program runs once for each rank, with the environment that torchrun would give it, so it needs no launcher. It is not run through a shell. Without it, the role is warm: its ranks stay up and wait for calls.'
                      x-kubernetes-validations:
                      - rule: size(self) > 0 && self[0] != ''
                        message: must start with a program, as in [python, train.py], or be left out for a warm group
                    preload:
                      description: Keeps a second process waiting for each rank, with the script's libraries imported, so that a restart need not import them. On a warm role it does so for the next `kubectl collective run`. Each takes the memory of those imports, and none of the GPU's.
                      type: boolean
                      default: false
                    actor:
                      maxLength: 512
                      type: string
                      description: A class, as `package.module:Class`. Each rank keeps one instance of it between calls, and clients call its methods.
                      x-kubernetes-validations:
                      - rule: self.matches('^[A-Za-z_][A-Za-z0-9_]*([.][A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*([.][A-Za-z_][A-Za-z0-9_]*)*$')
                        message: must name a class as package.module:Class
                    env:
                      description: Environment variables for this role's ranks. They override those in `spec.env`.
                      items:
                        properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}
                        required: [name]
                        type: object
                      type: array
                    envFrom:
                      description: Secrets and ConfigMaps whose keys become variables of this role's ranks. They override those from `spec.envFrom`, and any `env` overrides them.
                      items:
                        properties: {configMapRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}, prefix: {type: string}, secretRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}}
                        type: object
                      type: array
                    defaultProcessGroup:
                      description: Whether the role's ranks initialize torch's default process group. Turn it off for code that initializes its own, as vLLM does. The role's communicator is then available only as `ctx.group`. For a job, it says that the command means to make a world of its own.
                      type: boolean
                      default: true
                    template:
                      description: A partial pod template, merged over the operator's. The ranks run in the container named `worker`.
                      properties: {metadata: {type: object, properties: {annotations: {type: object, additionalProperties: {type: string}}, labels: {type: object, additionalProperties: {type: string, maxLength: 63, x-kubernetes-validations: [{rule: 'self.matches(''^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$'')', message: 'must be a label value: at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'}]}, maxProperties: 64, x-kubernetes-validations: [{rule: 'self.all(key, key.matches(''^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'') && !key.matches(''^[^/]{254,}/.*$''))', message: 'each key must be a label key: an optional lower-case domain and ''/'', then at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'}, {rule: '![''kubecollective.io/group'', ''kubecollective.io/role'', ''app.kubernetes.io/created-by'', ''ray.io/cluster'', ''ray.io/group'', ''ray.io/identifier'', ''ray.io/node-type''].exists(key, key in self)', message: 'remove the labels that the operator and KubeRay set: kubecollective.io/group, kubecollective.io/role, app.kubernetes.io/created-by, ray.io/cluster, ray.io/group, ray.io/identifier, ray.io/node-type'}]}}}, spec: {properties: {activeDeadlineSeconds: {format: int64, type: integer}, affinity: {properties: {nodeAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {preference: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchFields: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object, x-kubernetes-map-type: atomic}, weight: {format: int32, type: integer}}, required: [weight, preference], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {properties: {nodeSelectorTerms: {items: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchFields: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object, x-kubernetes-map-type: atomic}, type: array, x-kubernetes-list-type: atomic}}, required: [nodeSelectorTerms], type: object, x-kubernetes-map-type: atomic}}, type: object}, podAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {podAffinityTerm: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, weight: {format: int32, type: integer}}, required: [weight, podAffinityTerm], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, podAntiAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {podAffinityTerm: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, weight: {format: int32, type: integer}}, required: [weight, podAffinityTerm], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}}, type: object}, automountServiceAccountToken: {type: boolean}, containers: {items: {properties: {args: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, env: {items: {properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, envFrom: {items: {properties: {configMapRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}, prefix: {type: string}, secretRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}, image: {type: string}, imagePullPolicy: {type: string}, lifecycle: {properties: {postStart: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, preStop: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, stopSignal: {type: string}}, type: object}, livenessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, name: {type: string}, ports: {items: {properties: {containerPort: {format: int32, type: integer}, hostIP: {type: string}, hostPort: {format: int32, type: integer}, name: {type: string}, protocol: {type: string, default: TCP}}, required: [containerPort], type: object}, type: array, x-kubernetes-list-map-keys: [containerPort, protocol], x-kubernetes-list-type: map}, readinessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, resizePolicy: {items: {properties: {resourceName: {type: string}, restartPolicy: {type: string}}, required: [resourceName, restartPolicy], type: object}, type: array, x-kubernetes-list-type: atomic}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, restartPolicyRules: {items: {properties: {action: {type: string}, exitCodes: {properties: {operator: {type: string}, values: {items: {format: int32, type: integer}, type: array, x-kubernetes-list-type: set}}, required: [operator], type: object}}, required: [action], type: object}, type: array, x-kubernetes-list-type: atomic}, securityContext: {properties: {allowPrivilegeEscalation: {type: boolean}, appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, capabilities: {properties: {add: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, drop: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, privileged: {type: boolean}, procMount: {type: string}, readOnlyRootFilesystem: {type: boolean}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, startupProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, stdin: {type: boolean}, stdinOnce: {type: boolean}, terminationMessagePath: {type: string}, terminationMessagePolicy: {type: string}, tty: {type: boolean}, volumeDevices: {items: {properties: {devicePath: {type: string}, name: {type: string}}, required: [name, devicePath], type: object}, type: array, x-kubernetes-list-map-keys: [devicePath], x-kubernetes-list-type: map}, volumeMounts: {items: {properties: {mountPath: {type: string}, mountPropagation: {type: string}, name: {type: string}, readOnly: {type: boolean}, recursiveReadOnly: {type: string}, subPath: {type: string}, subPathExpr: {type: string}}, required: [name, mountPath], type: object}, type: array, x-kubernetes-list-map-keys: [mountPath], x-kubernetes-list-type: map}, workingDir: {type: string}}, required: [name], type: object, x-kubernetes-validations: [{rule: '!(self.name in [''worker'']) || !(has(self.command) || has(self.args))', message: 'the operator starts the container named worker: remove its command and args, and give your program as the role''s command'}, {rule: 'self.name in [''worker''] || has(self.image)', message: 'name this container worker to change the operator''s, or give it an image to add a sidecar'}]}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, dnsConfig: {properties: {nameservers: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, options: {items: {properties: {name: {type: string}, value: {type: string}}, type: object}, type: array, x-kubernetes-list-type: atomic}, searches: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, dnsPolicy: {type: string}, enableServiceLinks: {type: boolean}, hostAliases: {items: {properties: {hostnames: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, ip: {type: string}}, required: [ip], type: object}, type: array, x-kubernetes-list-map-keys: [ip], x-kubernetes-list-type: map}, hostIPC: {type: boolean}, hostNetwork: {type: boolean}, hostPID: {type: boolean}, hostUsers: {type: boolean}, hostname: {type: string}, hostnameOverride: {type: string}, imagePullSecrets: {items: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, initContainers: {items: {properties: {args: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, env: {items: {properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, envFrom: {items: {properties: {configMapRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}, prefix: {type: string}, secretRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}, image: {type: string}, imagePullPolicy: {type: string}, lifecycle: {properties: {postStart: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, preStop: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, stopSignal: {type: string}}, type: object}, livenessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, name: {type: string}, ports: {items: {properties: {containerPort: {format: int32, type: integer}, hostIP: {type: string}, hostPort: {format: int32, type: integer}, name: {type: string}, protocol: {type: string, default: TCP}}, required: [containerPort], type: object}, type: array, x-kubernetes-list-map-keys: [containerPort, protocol], x-kubernetes-list-type: map}, readinessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, resizePolicy: {items: {properties: {resourceName: {type: string}, restartPolicy: {type: string}}, required: [resourceName, restartPolicy], type: object}, type: array, x-kubernetes-list-type: atomic}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, restartPolicyRules: {items: {properties: {action: {type: string}, exitCodes: {properties: {operator: {type: string}, values: {items: {format: int32, type: integer}, type: array, x-kubernetes-list-type: set}}, required: [operator], type: object}}, required: [action], type: object}, type: array, x-kubernetes-list-type: atomic}, securityContext: {properties: {allowPrivilegeEscalation: {type: boolean}, appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, capabilities: {properties: {add: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, drop: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, privileged: {type: boolean}, procMount: {type: string}, readOnlyRootFilesystem: {type: boolean}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, startupProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, stdin: {type: boolean}, stdinOnce: {type: boolean}, terminationMessagePath: {type: string}, terminationMessagePolicy: {type: string}, tty: {type: boolean}, volumeDevices: {items: {properties: {devicePath: {type: string}, name: {type: string}}, required: [name, devicePath], type: object}, type: array, x-kubernetes-list-map-keys: [devicePath], x-kubernetes-list-type: map}, volumeMounts: {items: {properties: {mountPath: {type: string}, mountPropagation: {type: string}, name: {type: string}, readOnly: {type: boolean}, recursiveReadOnly: {type: string}, subPath: {type: string}, subPathExpr: {type: string}}, required: [name, mountPath], type: object}, type: array, x-kubernetes-list-map-keys: [mountPath], x-kubernetes-list-type: map}, workingDir: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, nodeName: {type: string}, nodeSelector: {additionalProperties: {type: string}, type: object, x-kubernetes-map-type: atomic}, os: {properties: {name: {type: string}}, required: [name], type: object}, overhead: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, preemptionPolicy: {type: string}, priority: {format: int32, type: integer}, priorityClassName: {type: string}, readinessGates: {items: {properties: {conditionType: {type: string}}, required: [conditionType], type: object}, type: array, x-kubernetes-list-type: atomic}, resourceClaims: {items: {properties: {name: {type: string}, resourceClaimName: {type: string}, resourceClaimTemplateName: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, runtimeClassName: {type: string}, schedulerName: {type: string}, schedulingGates: {items: {properties: {name: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, securityContext: {properties: {appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, fsGroup: {format: int64, type: integer}, fsGroupChangePolicy: {type: string}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxChangePolicy: {type: string}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, supplementalGroups: {items: {format: int64, type: integer}, type: array, x-kubernetes-list-type: atomic}, supplementalGroupsPolicy: {type: string}, sysctls: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, serviceAccount: {type: string}, serviceAccountName: {type: string}, setHostnameAsFQDN: {type: boolean}, shareProcessNamespace: {type: boolean}, subdomain: {type: string}, terminationGracePeriodSeconds: {format: int64, type: integer}, tolerations: {items: {properties: {effect: {type: string}, key: {type: string}, operator: {type: string}, tolerationSeconds: {format: int64, type: integer}, value: {type: string}}, type: object}, type: array, x-kubernetes-list-type: atomic}, topologySpreadConstraints: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, maxSkew: {format: int32, type: integer}, minDomains: {format: int32, type: integer}, nodeAffinityPolicy: {type: string}, nodeTaintsPolicy: {type: string}, topologyKey: {type: string}, whenUnsatisfiable: {type: string}}, required: [maxSkew, topologyKey, whenUnsatisfiable], type: object}, type: array, x-kubernetes-list-map-keys: [topologyKey, whenUnsatisfiable], x-kubernetes-list-type: map}, volumes: {items: {properties: {awsElasticBlockStore: {properties: {fsType: {type: string}, partition: {format: int32, type: integer}, readOnly: {type: boolean}, volumeID: {type: string}}, required: [volumeID], type: object}, azureDisk: {properties: {cachingMode: {type: string}, diskName: {type: string}, diskURI: {type: string}, fsType: {type: string}, kind: {type: string}, readOnly: {type: boolean}}, required: [diskName, diskURI], type: object}, azureFile: {properties: {readOnly: {type: boolean}, secretName: {type: string}, shareName: {type: string}}, required: [secretName, shareName], type: object}, cephfs: {properties: {monitors: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, readOnly: {type: boolean}, secretFile: {type: string}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, user: {type: string}}, required: [monitors], type: object}, cinder: {properties: {fsType: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, volumeID: {type: string}}, required: [volumeID], type: object}, configMap: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, csi: {properties: {driver: {type: string}, fsType: {type: string}, nodePublishSecretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, readOnly: {type: boolean}, volumeAttributes: {additionalProperties: {type: string}, type: object}}, required: [driver], type: object}, downwardAPI: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, mode: {format: int32, type: integer}, path: {type: string}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}}, required: [path], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, emptyDir: {properties: {medium: {type: string}, sizeLimit: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}}, type: object}, ephemeral: {properties: {volumeClaimTemplate: {properties: {metadata: {type: object, properties: {annotations: {type: object, additionalProperties: {type: string}}, labels: {type: object, additionalProperties: {type: string}}}}, spec: {properties: {accessModes: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, dataSource: {properties: {apiGroup: {type: string}, kind: {type: string}, name: {type: string}}, required: [kind, name], type: object, x-kubernetes-map-type: atomic}, dataSourceRef: {properties: {apiGroup: {type: string}, kind: {type: string}, name: {type: string}, namespace: {type: string}}, required: [kind, name], type: object}, resources: {properties: {limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, selector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, storageClassName: {type: string}, volumeAttributesClassName: {type: string}, volumeMode: {type: string}, volumeName: {type: string}}, type: object}}, required: [spec], type: object}}, type: object}, fc: {properties: {fsType: {type: string}, lun: {format: int32, type: integer}, readOnly: {type: boolean}, targetWWNs: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, wwids: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, flexVolume: {properties: {driver: {type: string}, fsType: {type: string}, options: {additionalProperties: {type: string}, type: object}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}}, required: [driver], type: object}, flocker: {properties: {datasetName: {type: string}, datasetUUID: {type: string}}, type: object}, gcePersistentDisk: {properties: {fsType: {type: string}, partition: {format: int32, type: integer}, pdName: {type: string}, readOnly: {type: boolean}}, required: [pdName], type: object}, gitRepo: {properties: {directory: {type: string}, repository: {type: string}, revision: {type: string}}, required: [repository], type: object}, glusterfs: {properties: {endpoints: {type: string}, path: {type: string}, readOnly: {type: boolean}}, required: [endpoints, path], type: object}, hostPath: {properties: {path: {type: string}, type: {type: string}}, required: [path], type: object}, image: {properties: {pullPolicy: {type: string}, reference: {type: string}}, type: object}, iscsi: {properties: {chapAuthDiscovery: {type: boolean}, chapAuthSession: {type: boolean}, fsType: {type: string}, initiatorName: {type: string}, iqn: {type: string}, iscsiInterface: {type: string}, lun: {format: int32, type: integer}, portals: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, targetPortal: {type: string}}, required: [targetPortal, iqn, lun], type: object}, name: {type: string}, nfs: {properties: {path: {type: string}, readOnly: {type: boolean}, server: {type: string}}, required: [server, path], type: object}, persistentVolumeClaim: {properties: {claimName: {type: string}, readOnly: {type: boolean}}, required: [claimName], type: object}, photonPersistentDisk: {properties: {fsType: {type: string}, pdID: {type: string}}, required: [pdID], type: object}, portworxVolume: {properties: {fsType: {type: string}, readOnly: {type: boolean}, volumeID: {type: string}}, required: [volumeID], type: object}, projected: {properties: {defaultMode: {format: int32, type: integer}, sources: {items: {properties: {clusterTrustBundle: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, name: {type: string}, optional: {type: boolean}, path: {type: string}, signerName: {type: string}}, required: [path], type: object}, configMap: {properties: {items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, downwardAPI: {properties: {items: {items: {properties: {fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, mode: {format: int32, type: integer}, path: {type: string}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}}, required: [path], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, podCertificate: {properties: {certificateChainPath: {type: string}, credentialBundlePath: {type: string}, keyPath: {type: string}, keyType: {type: string}, maxExpirationSeconds: {format: int32, type: integer}, signerName: {type: string}}, required: [signerName, keyType], type: object}, secret: {properties: {items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, serviceAccountToken: {properties: {audience: {type: string}, expirationSeconds: {format: int64, type: integer}, path: {type: string}}, required: [path], type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, quobyte: {properties: {group: {type: string}, readOnly: {type: boolean}, registry: {type: string}, tenant: {type: string}, user: {type: string}, volume: {type: string}}, required: [registry, volume], type: object}, rbd: {properties: {fsType: {type: string}, image: {type: string}, keyring: {type: string}, monitors: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, pool: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, user: {type: string}}, required: [monitors, image], type: object}, scaleIO: {properties: {fsType: {type: string}, gateway: {type: string}, protectionDomain: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, sslEnabled: {type: boolean}, storageMode: {type: string}, storagePool: {type: string}, system: {type: string}, volumeName: {type: string}}, required: [gateway, system, secretRef], type: object}, secret: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, optional: {type: boolean}, secretName: {type: string}}, type: object}, storageos: {properties: {fsType: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, volumeName: {type: string}, volumeNamespace: {type: string}}, type: object}, vsphereVolume: {properties: {fsType: {type: string}, storagePolicyID: {type: string}, storagePolicyName: {type: string}, volumePath: {type: string}}, required: [volumePath], type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}}, type: object, x-kubernetes-validations: [{rule: '!has(self.restartPolicy)', message: 'the operator decides what restarts: remove restartPolicy, and use spec.recovery', fieldPath: .restartPolicy}]}}
                      type: object
                  x-kubernetes-validations:
                  - rule: '!has(self.minReplicas) || (self.replicas - self.minReplicas) >= 0 && (self.replicaStep < 1 || (self.replicas - self.minReplicas) % self.replicaStep == 0)'
                    message: must be minReplicas, or that plus a multiple of replicaStep
                    fieldPath: .replicas
                  - rule: '!has(self.replicaStep) || self.replicaStep == 1 || has(self.minReplicas)'
                    message: 'only an elastic role changes its size: set minReplicas, or remove replicaStep'
                    fieldPath: .replicaStep
                  - rule: '!has(self.gpu) || !has(self.ranksPerPod) || self.ranksPerPod < 1 || self.gpu.count <= self.ranksPerPod || self.gpu.count % self.ranksPerPod == 0'
                    message: 'a pod''s GPUs are shared out evenly: make gpu.count a multiple of ranksPerPod'
                    fieldPath: .ranksPerPod
                  - rule: '!(has(self.command) && has(self.actor))'
                    message: 'a role runs a command or keeps an actor, not both: remove one'
                    fieldPath: .actor
                maxItems: 16
                minItems: 1
                type: array
                x-kubernetes-validations:
                - rule: 'self.map(w, w.replicas * (has(w.ranksPerPod) ? w.ranksPerPod : has(w.gpu) ? w.gpu.count : 1)).sum() <= 4096'
                  message: 'a group holds at most 4096 ranks over all roles: lower replicas or ranksPerPod'
                - rule: self.all(a, self.exists_one(b, a.role == b.role))
                  message: 'two entries have the same role (the default is worker): give each its own'
              replicas:
                maximum: 4096
                minimum: 1
                type: integer
                description: What `kubectl scale` writes, since it cannot reach into a list. The operator moves it to the `replicas` of the group's only role. Leave it out of a manifest.
              head:
                type: object
                description: The pod that runs the Ray head and the coordinator. It holds no rank.
                default: {}
                properties:
                  resources:
                    description: Requests and limits of the Ray head's container. It has small requests by default. With a limit here, the coordinator's container gets one too.
                    properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}
                    type: object
                  nodeSelector:
                    additionalProperties:
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                        message: 'must be a label value: at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'
                    description: Labels that a node must have to run the head pod.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') && !key.matches('^[^/]{254,}/.*$'))
                      message: 'each key must be a label key: an optional lower-case domain and ''/'', then at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'
                  template:
                    description: A partial pod template, merged over the operator's. Its containers are named `ray-head` and `coordinator`.
                    properties: {metadata: {type: object, properties: {annotations: {type: object, additionalProperties: {type: string}}, labels: {type: object, additionalProperties: {type: string, maxLength: 63, x-kubernetes-validations: [{rule: 'self.matches(''^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$'')', message: 'must be a label value: at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'}]}, maxProperties: 64, x-kubernetes-validations: [{rule: 'self.all(key, key.matches(''^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'') && !key.matches(''^[^/]{254,}/.*$''))', message: 'each key must be a label key: an optional lower-case domain and ''/'', then at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'}, {rule: '![''kubecollective.io/group'', ''kubecollective.io/role'', ''app.kubernetes.io/created-by'', ''ray.io/cluster'', ''ray.io/group'', ''ray.io/identifier'', ''ray.io/node-type''].exists(key, key in self)', message: 'remove the labels that the operator and KubeRay set: kubecollective.io/group, kubecollective.io/role, app.kubernetes.io/created-by, ray.io/cluster, ray.io/group, ray.io/identifier, ray.io/node-type'}]}}}, spec: {properties: {activeDeadlineSeconds: {format: int64, type: integer}, affinity: {properties: {nodeAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {preference: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchFields: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object, x-kubernetes-map-type: atomic}, weight: {format: int32, type: integer}}, required: [weight, preference], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {properties: {nodeSelectorTerms: {items: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchFields: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object, x-kubernetes-map-type: atomic}, type: array, x-kubernetes-list-type: atomic}}, required: [nodeSelectorTerms], type: object, x-kubernetes-map-type: atomic}}, type: object}, podAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {podAffinityTerm: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, weight: {format: int32, type: integer}}, required: [weight, podAffinityTerm], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, podAntiAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {podAffinityTerm: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, weight: {format: int32, type: integer}}, required: [weight, podAffinityTerm], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}}, type: object}, automountServiceAccountToken: {type: boolean}, containers: {items: {properties: {args: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, env: {items: {properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, envFrom: {items: {properties: {configMapRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}, prefix: {type: string}, secretRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}, image: {type: string}, imagePullPolicy: {type: string}, lifecycle: {properties: {postStart: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, preStop: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, stopSignal: {type: string}}, type: object}, livenessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, name: {type: string}, ports: {items: {properties: {containerPort: {format: int32, type: integer}, hostIP: {type: string}, hostPort: {format: int32, type: integer}, name: {type: string}, protocol: {type: string, default: TCP}}, required: [containerPort], type: object}, type: array, x-kubernetes-list-map-keys: [containerPort, protocol], x-kubernetes-list-type: map}, readinessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, resizePolicy: {items: {properties: {resourceName: {type: string}, restartPolicy: {type: string}}, required: [resourceName, restartPolicy], type: object}, type: array, x-kubernetes-list-type: atomic}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, restartPolicyRules: {items: {properties: {action: {type: string}, exitCodes: {properties: {operator: {type: string}, values: {items: {format: int32, type: integer}, type: array, x-kubernetes-list-type: set}}, required: [operator], type: object}}, required: [action], type: object}, type: array, x-kubernetes-list-type: atomic}, securityContext: {properties: {allowPrivilegeEscalation: {type: boolean}, appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, capabilities: {properties: {add: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, drop: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, privileged: {type: boolean}, procMount: {type: string}, readOnlyRootFilesystem: {type: boolean}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, startupProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, stdin: {type: boolean}, stdinOnce: {type: boolean}, terminationMessagePath: {type: string}, terminationMessagePolicy: {type: string}, tty: {type: boolean}, volumeDevices: {items: {properties: {devicePath: {type: string}, name: {type: string}}, required: [name, devicePath], type: object}, type: array, x-kubernetes-list-map-keys: [devicePath], x-kubernetes-list-type: map}, volumeMounts: {items: {properties: {mountPath: {type: string}, mountPropagation: {type: string}, name: {type: string}, readOnly: {type: boolean}, recursiveReadOnly: {type: string}, subPath: {type: string}, subPathExpr: {type: string}}, required: [name, mountPath], type: object}, type: array, x-kubernetes-list-map-keys: [mountPath], x-kubernetes-list-type: map}, workingDir: {type: string}}, required: [name], type: object, x-kubernetes-validations: [{rule: '!(self.name in [''ray-head'', ''coordinator'']) || !(has(self.command) || has(self.args))', message: 'the operator starts the container named ray-head or coordinator: remove its command and args, and give your program as the role''s command'}, {rule: 'self.name in [''ray-head'', ''coordinator''] || has(self.image)', message: 'name this container ray-head or coordinator to change the operator''s, or give it an image to add a sidecar'}]}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, dnsConfig: {properties: {nameservers: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, options: {items: {properties: {name: {type: string}, value: {type: string}}, type: object}, type: array, x-kubernetes-list-type: atomic}, searches: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, dnsPolicy: {type: string}, enableServiceLinks: {type: boolean}, hostAliases: {items: {properties: {hostnames: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, ip: {type: string}}, required: [ip], type: object}, type: array, x-kubernetes-list-map-keys: [ip], x-kubernetes-list-type: map}, hostIPC: {type: boolean}, hostNetwork: {type: boolean}, hostPID: {type: boolean}, hostUsers: {type: boolean}, hostname: {type: string}, hostnameOverride: {type: string}, imagePullSecrets: {items: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, initContainers: {items: {properties: {args: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, env: {items: {properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, envFrom: {items: {properties: {configMapRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}, prefix: {type: string}, secretRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}, image: {type: string}, imagePullPolicy: {type: string}, lifecycle: {properties: {postStart: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, preStop: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, stopSignal: {type: string}}, type: object}, livenessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, name: {type: string}, ports: {items: {properties: {containerPort: {format: int32, type: integer}, hostIP: {type: string}, hostPort: {format: int32, type: integer}, name: {type: string}, protocol: {type: string, default: TCP}}, required: [containerPort], type: object}, type: array, x-kubernetes-list-map-keys: [containerPort, protocol], x-kubernetes-list-type: map}, readinessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, resizePolicy: {items: {properties: {resourceName: {type: string}, restartPolicy: {type: string}}, required: [resourceName, restartPolicy], type: object}, type: array, x-kubernetes-list-type: atomic}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, restartPolicyRules: {items: {properties: {action: {type: string}, exitCodes: {properties: {operator: {type: string}, values: {items: {format: int32, type: integer}, type: array, x-kubernetes-list-type: set}}, required: [operator], type: object}}, required: [action], type: object}, type: array, x-kubernetes-list-type: atomic}, securityContext: {properties: {allowPrivilegeEscalation: {type: boolean}, appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, capabilities: {properties: {add: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, drop: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, privileged: {type: boolean}, procMount: {type: string}, readOnlyRootFilesystem: {type: boolean}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, startupProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, stdin: {type: boolean}, stdinOnce: {type: boolean}, terminationMessagePath: {type: string}, terminationMessagePolicy: {type: string}, tty: {type: boolean}, volumeDevices: {items: {properties: {devicePath: {type: string}, name: {type: string}}, required: [name, devicePath], type: object}, type: array, x-kubernetes-list-map-keys: [devicePath], x-kubernetes-list-type: map}, volumeMounts: {items: {properties: {mountPath: {type: string}, mountPropagation: {type: string}, name: {type: string}, readOnly: {type: boolean}, recursiveReadOnly: {type: string}, subPath: {type: string}, subPathExpr: {type: string}}, required: [name, mountPath], type: object}, type: array, x-kubernetes-list-map-keys: [mountPath], x-kubernetes-list-type: map}, workingDir: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, nodeName: {type: string}, nodeSelector: {additionalProperties: {type: string}, type: object, x-kubernetes-map-type: atomic}, os: {properties: {name: {type: string}}, required: [name], type: object}, overhead: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, preemptionPolicy: {type: string}, priority: {format: int32, type: integer}, priorityClassName: {type: string}, readinessGates: {items: {properties: {conditionType: {type: string}}, required: [conditionType], type: object}, type: array, x-kubernetes-list-type: atomic}, resourceClaims: {items: {properties: {name: {type: string}, resourceClaimName: {type: string}, resourceClaimTemplateName: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, runtimeClassName: {type: string}, schedulerName: {type: string}, schedulingGates: {items: {properties: {name: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, securityContext: {properties: {appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, fsGroup: {format: int64, type: integer}, fsGroupChangePolicy: {type: string}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxChangePolicy: {type: string}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, supplementalGroups: {items: {format: int64, type: integer}, type: array, x-kubernetes-list-type: atomic}, supplementalGroupsPolicy: {type: string}, sysctls: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, serviceAccount: {type: string}, serviceAccountName: {type: string}, setHostnameAsFQDN: {type: boolean}, shareProcessNamespace: {type: boolean, x-kubernetes-validations: [{rule: self, message: 'the coordinator must see the Ray head''s processes: remove shareProcessNamespace'}]}, subdomain: {type: string}, terminationGracePeriodSeconds: {format: int64, type: integer}, tolerations: {items: {properties: {effect: {type: string}, key: {type: string}, operator: {type: string}, tolerationSeconds: {format: int64, type: integer}, value: {type: string}}, type: object}, type: array, x-kubernetes-list-type: atomic}, topologySpreadConstraints: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, maxSkew: {format: int32, type: integer}, minDomains: {format: int32, type: integer}, nodeAffinityPolicy: {type: string}, nodeTaintsPolicy: {type: string}, topologyKey: {type: string}, whenUnsatisfiable: {type: string}}, required: [maxSkew, topologyKey, whenUnsatisfiable], type: object}, type: array, x-kubernetes-list-map-keys: [topologyKey, whenUnsatisfiable], x-kubernetes-list-type: map}, volumes: {items: {properties: {awsElasticBlockStore: {properties: {fsType: {type: string}, partition: {format: int32, type: integer}, readOnly: {type: boolean}, volumeID: {type: string}}, required: [volumeID], type: object}, azureDisk: {properties: {cachingMode: {type: string}, diskName: {type: string}, diskURI: {type: string}, fsType: {type: string}, kind: {type: string}, readOnly: {type: boolean}}, required: [diskName, diskURI], type: object}, azureFile: {properties: {readOnly: {type: boolean}, secretName: {type: string}, shareName: {type: string}}, required: [secretName, shareName], type: object}, cephfs: {properties: {monitors: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, readOnly: {type: boolean}, secretFile: {type: string}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, user: {type: string}}, required: [monitors], type: object}, cinder: {properties: {fsType: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, volumeID: {type: string}}, required: [volumeID], type: object}, configMap: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, csi: {properties: {driver: {type: string}, fsType: {type: string}, nodePublishSecretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, readOnly: {type: boolean}, volumeAttributes: {additionalProperties: {type: string}, type: object}}, required: [driver], type: object}, downwardAPI: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, mode: {format: int32, type: integer}, path: {type: string}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}}, required: [path], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, emptyDir: {properties: {medium: {type: string}, sizeLimit: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}}, type: object}, ephemeral: {properties: {volumeClaimTemplate: {properties: {metadata: {type: object, properties: {annotations: {type: object, additionalProperties: {type: string}}, labels: {type: object, additionalProperties: {type: string}}}}, spec: {properties: {accessModes: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, dataSource: {properties: {apiGroup: {type: string}, kind: {type: string}, name: {type: string}}, required: [kind, name], type: object, x-kubernetes-map-type: atomic}, dataSourceRef: {properties: {apiGroup: {type: string}, kind: {type: string}, name: {type: string}, namespace: {type: string}}, required: [kind, name], type: object}, resources: {properties: {limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, selector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, storageClassName: {type: string}, volumeAttributesClassName: {type: string}, volumeMode: {type: string}, volumeName: {type: string}}, type: object}}, required: [spec], type: object}}, type: object}, fc: {properties: {fsType: {type: string}, lun: {format: int32, type: integer}, readOnly: {type: boolean}, targetWWNs: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, wwids: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, flexVolume: {properties: {driver: {type: string}, fsType: {type: string}, options: {additionalProperties: {type: string}, type: object}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}}, required: [driver], type: object}, flocker: {properties: {datasetName: {type: string}, datasetUUID: {type: string}}, type: object}, gcePersistentDisk: {properties: {fsType: {type: string}, partition: {format: int32, type: integer}, pdName: {type: string}, readOnly: {type: boolean}}, required: [pdName], type: object}, gitRepo: {properties: {directory: {type: string}, repository: {type: string}, revision: {type: string}}, required: [repository], type: object}, glusterfs: {properties: {endpoints: {type: string}, path: {type: string}, readOnly: {type: boolean}}, required: [endpoints, path], type: object}, hostPath: {properties: {path: {type: string}, type: {type: string}}, required: [path], type: object}, image: {properties: {pullPolicy: {type: string}, reference: {type: string}}, type: object}, iscsi: {properties: {chapAuthDiscovery: {type: boolean}, chapAuthSession: {type: boolean}, fsType: {type: string}, initiatorName: {type: string}, iqn: {type: string}, iscsiInterface: {type: string}, lun: {format: int32, type: integer}, portals: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, targetPortal: {type: string}}, required: [targetPortal, iqn, lun], type: object}, name: {type: string}, nfs: {properties: {path: {type: string}, readOnly: {type: boolean}, server: {type: string}}, required: [server, path], type: object}, persistentVolumeClaim: {properties: {claimName: {type: string}, readOnly: {type: boolean}}, required: [claimName], type: object}, photonPersistentDisk: {properties: {fsType: {type: string}, pdID: {type: string}}, required: [pdID], type: object}, portworxVolume: {properties: {fsType: {type: string}, readOnly: {type: boolean}, volumeID: {type: string}}, required: [volumeID], type: object}, projected: {properties: {defaultMode: {format: int32, type: integer}, sources: {items: {properties: {clusterTrustBundle: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, name: {type: string}, optional: {type: boolean}, path: {type: string}, signerName: {type: string}}, required: [path], type: object}, configMap: {properties: {items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, downwardAPI: {properties: {items: {items: {properties: {fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, mode: {format: int32, type: integer}, path: {type: string}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}}, required: [path], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, podCertificate: {properties: {certificateChainPath: {type: string}, credentialBundlePath: {type: string}, keyPath: {type: string}, keyType: {type: string}, maxExpirationSeconds: {format: int32, type: integer}, signerName: {type: string}}, required: [signerName, keyType], type: object}, secret: {properties: {items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, serviceAccountToken: {properties: {audience: {type: string}, expirationSeconds: {format: int64, type: integer}, path: {type: string}}, required: [path], type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, quobyte: {properties: {group: {type: string}, readOnly: {type: boolean}, registry: {type: string}, tenant: {type: string}, user: {type: string}, volume: {type: string}}, required: [registry, volume], type: object}, rbd: {properties: {fsType: {type: string}, image: {type: string}, keyring: {type: string}, monitors: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, pool: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, user: {type: string}}, required: [monitors, image], type: object}, scaleIO: {properties: {fsType: {type: string}, gateway: {type: string}, protectionDomain: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, sslEnabled: {type: boolean}, storageMode: {type: string}, storagePool: {type: string}, system: {type: string}, volumeName: {type: string}}, required: [gateway, system, secretRef], type: object}, secret: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, optional: {type: boolean}, secretName: {type: string}}, type: object}, storageos: {properties: {fsType: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, volumeName: {type: string}, volumeNamespace: {type: string}}, type: object}, vsphereVolume: {properties: {fsType: {type: string}, storagePolicyID: {type: string}, storagePolicyName: {type: string}, volumePath: {type: string}}, required: [volumePath], type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}}, type: object, x-kubernetes-validations: [{rule: '!has(self.restartPolicy)', message: 'the operator decides what restarts: remove restartPolicy, and use spec.recovery', fieldPath: .restartPolicy}]}}
                    type: object
                  dashboard:
                    description: Start Ray's dashboard and job API.
                    type: boolean
                    default: false
              cpuPods:
                type: object
                description: Pods that hold no rank, and run Ray tasks, such as those of Ray Data. With them, the roles' pods offer Ray no CPU. The group is Ready without them, and losing one restarts no rank.
                properties:
                  replicas:
                    description: The number of CPU pods. Changing it leaves the other pods alone, except in a Kueue queue.
                    maximum: 1024
                    minimum: 0
                    type: integer
                    default: 1
                  resources:
                    description: 'Requests and limits of each pod''s container. Ray runs as many tasks in a pod as it has CPUs: its limit, or else its request, or else all of its node''s.'
                    properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object, x-kubernetes-validations: [{rule: '!(''nvidia.com/gpu'' in self)', message: 'CPU pods get no GPU: remove nvidia.com/gpu, or use a role'}]}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}
                    type: object
                  nodeSelector:
                    additionalProperties:
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - rule: self.matches('^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')
                        message: 'must be a label value: at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'
                    description: Labels that a node must have to run these pods.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') && !key.matches('^[^/]{254,}/.*$'))
                      message: 'each key must be a label key: an optional lower-case domain and ''/'', then at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'
                  tolerations:
                    description: Tolerations, as in a pod.
                    items:
                      properties: {effect: {type: string}, key: {type: string}, operator: {type: string}, tolerationSeconds: {format: int64, type: integer}, value: {type: string}}
                      type: object
                    type: array
                  env:
                    description: Environment variables for the tasks. They override those in `spec.env`.
                    items:
                      properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}
                      required: [name]
                      type: object
                    type: array
                  template:
                    description: A partial pod template, merged over the operator's. The tasks run in the container named `worker`.
                    properties: {metadata: {type: object, properties: {annotations: {type: object, additionalProperties: {type: string}}, labels: {type: object, additionalProperties: {type: string, maxLength: 63, x-kubernetes-validations: [{rule: 'self.matches(''^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$'')', message: 'must be a label value: at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'}]}, maxProperties: 64, x-kubernetes-validations: [{rule: 'self.all(key, key.matches(''^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'') && !key.matches(''^[^/]{254,}/.*$''))', message: 'each key must be a label key: an optional lower-case domain and ''/'', then at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'}, {rule: '![''kubecollective.io/group'', ''kubecollective.io/role'', ''app.kubernetes.io/created-by'', ''ray.io/cluster'', ''ray.io/group'', ''ray.io/identifier'', ''ray.io/node-type''].exists(key, key in self)', message: 'remove the labels that the operator and KubeRay set: kubecollective.io/group, kubecollective.io/role, app.kubernetes.io/created-by, ray.io/cluster, ray.io/group, ray.io/identifier, ray.io/node-type'}]}}}, spec: {properties: {activeDeadlineSeconds: {format: int64, type: integer}, affinity: {properties: {nodeAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {preference: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchFields: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object, x-kubernetes-map-type: atomic}, weight: {format: int32, type: integer}}, required: [weight, preference], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {properties: {nodeSelectorTerms: {items: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchFields: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object, x-kubernetes-map-type: atomic}, type: array, x-kubernetes-list-type: atomic}}, required: [nodeSelectorTerms], type: object, x-kubernetes-map-type: atomic}}, type: object}, podAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {podAffinityTerm: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, weight: {format: int32, type: integer}}, required: [weight, podAffinityTerm], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, podAntiAffinity: {properties: {preferredDuringSchedulingIgnoredDuringExecution: {items: {properties: {podAffinityTerm: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, weight: {format: int32, type: integer}}, required: [weight, podAffinityTerm], type: object}, type: array, x-kubernetes-list-type: atomic}, requiredDuringSchedulingIgnoredDuringExecution: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, mismatchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, namespaceSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, namespaces: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, topologyKey: {type: string}}, required: [topologyKey], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}}, type: object}, automountServiceAccountToken: {type: boolean}, containers: {items: {properties: {args: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, env: {items: {properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, envFrom: {items: {properties: {configMapRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}, prefix: {type: string}, secretRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}, image: {type: string}, imagePullPolicy: {type: string}, lifecycle: {properties: {postStart: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, preStop: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, stopSignal: {type: string}}, type: object}, livenessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, name: {type: string}, ports: {items: {properties: {containerPort: {format: int32, type: integer}, hostIP: {type: string}, hostPort: {format: int32, type: integer}, name: {type: string}, protocol: {type: string, default: TCP}}, required: [containerPort], type: object}, type: array, x-kubernetes-list-map-keys: [containerPort, protocol], x-kubernetes-list-type: map}, readinessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, resizePolicy: {items: {properties: {resourceName: {type: string}, restartPolicy: {type: string}}, required: [resourceName, restartPolicy], type: object}, type: array, x-kubernetes-list-type: atomic}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, restartPolicyRules: {items: {properties: {action: {type: string}, exitCodes: {properties: {operator: {type: string}, values: {items: {format: int32, type: integer}, type: array, x-kubernetes-list-type: set}}, required: [operator], type: object}}, required: [action], type: object}, type: array, x-kubernetes-list-type: atomic}, securityContext: {properties: {allowPrivilegeEscalation: {type: boolean}, appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, capabilities: {properties: {add: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, drop: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, privileged: {type: boolean}, procMount: {type: string}, readOnlyRootFilesystem: {type: boolean}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, startupProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, stdin: {type: boolean}, stdinOnce: {type: boolean}, terminationMessagePath: {type: string}, terminationMessagePolicy: {type: string}, tty: {type: boolean}, volumeDevices: {items: {properties: {devicePath: {type: string}, name: {type: string}}, required: [name, devicePath], type: object}, type: array, x-kubernetes-list-map-keys: [devicePath], x-kubernetes-list-type: map}, volumeMounts: {items: {properties: {mountPath: {type: string}, mountPropagation: {type: string}, name: {type: string}, readOnly: {type: boolean}, recursiveReadOnly: {type: string}, subPath: {type: string}, subPathExpr: {type: string}}, required: [name, mountPath], type: object}, type: array, x-kubernetes-list-map-keys: [mountPath], x-kubernetes-list-type: map}, workingDir: {type: string}}, required: [name], type: object, x-kubernetes-validations: [{rule: '!(self.name in [''worker'']) || !(has(self.command) || has(self.args))', message: 'the operator starts the container named worker: remove its command and args, and give your program as the role''s command'}, {rule: 'self.name in [''worker''] || has(self.image)', message: 'name this container worker to change the operator''s, or give it an image to add a sidecar'}]}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, dnsConfig: {properties: {nameservers: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, options: {items: {properties: {name: {type: string}, value: {type: string}}, type: object}, type: array, x-kubernetes-list-type: atomic}, searches: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, dnsPolicy: {type: string}, enableServiceLinks: {type: boolean}, hostAliases: {items: {properties: {hostnames: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, ip: {type: string}}, required: [ip], type: object}, type: array, x-kubernetes-list-map-keys: [ip], x-kubernetes-list-type: map}, hostIPC: {type: boolean}, hostNetwork: {type: boolean}, hostPID: {type: boolean}, hostUsers: {type: boolean}, hostname: {type: string}, hostnameOverride: {type: string}, imagePullSecrets: {items: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, initContainers: {items: {properties: {args: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, env: {items: {properties: {name: {type: string}, value: {type: string}, valueFrom: {properties: {configMapKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}, fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, fileKeyRef: {properties: {key: {type: string}, optional: {type: boolean}, path: {type: string}, volumeName: {type: string}}, required: [volumeName, path, key], type: object, x-kubernetes-map-type: atomic}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}, secretKeyRef: {properties: {key: {type: string}, name: {type: string}, optional: {type: boolean}}, required: [key], type: object, x-kubernetes-map-type: atomic}}, type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, envFrom: {items: {properties: {configMapRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}, prefix: {type: string}, secretRef: {properties: {name: {type: string}, optional: {type: boolean}}, type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}, image: {type: string}, imagePullPolicy: {type: string}, lifecycle: {properties: {postStart: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, preStop: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, sleep: {properties: {seconds: {format: int64, type: integer}}, required: [seconds], type: object}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}}, type: object}, stopSignal: {type: string}}, type: object}, livenessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, name: {type: string}, ports: {items: {properties: {containerPort: {format: int32, type: integer}, hostIP: {type: string}, hostPort: {format: int32, type: integer}, name: {type: string}, protocol: {type: string, default: TCP}}, required: [containerPort], type: object}, type: array, x-kubernetes-list-map-keys: [containerPort, protocol], x-kubernetes-list-type: map}, readinessProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, resizePolicy: {items: {properties: {resourceName: {type: string}, restartPolicy: {type: string}}, required: [resourceName, restartPolicy], type: object}, type: array, x-kubernetes-list-type: atomic}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, restartPolicyRules: {items: {properties: {action: {type: string}, exitCodes: {properties: {operator: {type: string}, values: {items: {format: int32, type: integer}, type: array, x-kubernetes-list-type: set}}, required: [operator], type: object}}, required: [action], type: object}, type: array, x-kubernetes-list-type: atomic}, securityContext: {properties: {allowPrivilegeEscalation: {type: boolean}, appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, capabilities: {properties: {add: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, drop: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, privileged: {type: boolean}, procMount: {type: string}, readOnlyRootFilesystem: {type: boolean}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, startupProbe: {properties: {exec: {properties: {command: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, failureThreshold: {format: int32, type: integer}, grpc: {properties: {port: {format: int32, type: integer}, service: {type: string}}, required: [port], type: object}, httpGet: {properties: {host: {type: string}, httpHeaders: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}, scheme: {type: string}}, required: [port], type: object}, initialDelaySeconds: {format: int32, type: integer}, periodSeconds: {format: int32, type: integer}, successThreshold: {format: int32, type: integer}, tcpSocket: {properties: {host: {type: string}, port: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true}}, required: [port], type: object}, terminationGracePeriodSeconds: {format: int64, type: integer}, timeoutSeconds: {format: int32, type: integer}}, type: object}, stdin: {type: boolean}, stdinOnce: {type: boolean}, terminationMessagePath: {type: string}, terminationMessagePolicy: {type: string}, tty: {type: boolean}, volumeDevices: {items: {properties: {devicePath: {type: string}, name: {type: string}}, required: [name, devicePath], type: object}, type: array, x-kubernetes-list-map-keys: [devicePath], x-kubernetes-list-type: map}, volumeMounts: {items: {properties: {mountPath: {type: string}, mountPropagation: {type: string}, name: {type: string}, readOnly: {type: boolean}, recursiveReadOnly: {type: string}, subPath: {type: string}, subPathExpr: {type: string}}, required: [name, mountPath], type: object}, type: array, x-kubernetes-list-map-keys: [mountPath], x-kubernetes-list-type: map}, workingDir: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, nodeName: {type: string}, nodeSelector: {additionalProperties: {type: string}, type: object, x-kubernetes-map-type: atomic}, os: {properties: {name: {type: string}}, required: [name], type: object}, overhead: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, preemptionPolicy: {type: string}, priority: {format: int32, type: integer}, priorityClassName: {type: string}, readinessGates: {items: {properties: {conditionType: {type: string}}, required: [conditionType], type: object}, type: array, x-kubernetes-list-type: atomic}, resourceClaims: {items: {properties: {name: {type: string}, resourceClaimName: {type: string}, resourceClaimTemplateName: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, resources: {properties: {claims: {items: {properties: {name: {type: string}, request: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, restartPolicy: {type: string}, runtimeClassName: {type: string}, schedulerName: {type: string}, schedulingGates: {items: {properties: {name: {type: string}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}, securityContext: {properties: {appArmorProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, fsGroup: {format: int64, type: integer}, fsGroupChangePolicy: {type: string}, runAsGroup: {format: int64, type: integer}, runAsNonRoot: {type: boolean}, runAsUser: {format: int64, type: integer}, seLinuxChangePolicy: {type: string}, seLinuxOptions: {properties: {level: {type: string}, role: {type: string}, type: {type: string}, user: {type: string}}, type: object}, seccompProfile: {properties: {localhostProfile: {type: string}, type: {type: string}}, required: [type], type: object}, supplementalGroups: {items: {format: int64, type: integer}, type: array, x-kubernetes-list-type: atomic}, supplementalGroupsPolicy: {type: string}, sysctls: {items: {properties: {name: {type: string}, value: {type: string}}, required: [name, value], type: object}, type: array, x-kubernetes-list-type: atomic}, windowsOptions: {properties: {gmsaCredentialSpec: {type: string}, gmsaCredentialSpecName: {type: string}, hostProcess: {type: boolean}, runAsUserName: {type: string}}, type: object}}, type: object}, serviceAccount: {type: string}, serviceAccountName: {type: string}, setHostnameAsFQDN: {type: boolean}, shareProcessNamespace: {type: boolean}, subdomain: {type: string}, terminationGracePeriodSeconds: {format: int64, type: integer}, tolerations: {items: {properties: {effect: {type: string}, key: {type: string}, operator: {type: string}, tolerationSeconds: {format: int64, type: integer}, value: {type: string}}, type: object}, type: array, x-kubernetes-list-type: atomic}, topologySpreadConstraints: {items: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, matchLabelKeys: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, maxSkew: {format: int32, type: integer}, minDomains: {format: int32, type: integer}, nodeAffinityPolicy: {type: string}, nodeTaintsPolicy: {type: string}, topologyKey: {type: string}, whenUnsatisfiable: {type: string}}, required: [maxSkew, topologyKey, whenUnsatisfiable], type: object}, type: array, x-kubernetes-list-map-keys: [topologyKey, whenUnsatisfiable], x-kubernetes-list-type: map}, volumes: {items: {properties: {awsElasticBlockStore: {properties: {fsType: {type: string}, partition: {format: int32, type: integer}, readOnly: {type: boolean}, volumeID: {type: string}}, required: [volumeID], type: object}, azureDisk: {properties: {cachingMode: {type: string}, diskName: {type: string}, diskURI: {type: string}, fsType: {type: string}, kind: {type: string}, readOnly: {type: boolean}}, required: [diskName, diskURI], type: object}, azureFile: {properties: {readOnly: {type: boolean}, secretName: {type: string}, shareName: {type: string}}, required: [secretName, shareName], type: object}, cephfs: {properties: {monitors: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, path: {type: string}, readOnly: {type: boolean}, secretFile: {type: string}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, user: {type: string}}, required: [monitors], type: object}, cinder: {properties: {fsType: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, volumeID: {type: string}}, required: [volumeID], type: object}, configMap: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, csi: {properties: {driver: {type: string}, fsType: {type: string}, nodePublishSecretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, readOnly: {type: boolean}, volumeAttributes: {additionalProperties: {type: string}, type: object}}, required: [driver], type: object}, downwardAPI: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, mode: {format: int32, type: integer}, path: {type: string}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}}, required: [path], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, emptyDir: {properties: {medium: {type: string}, sizeLimit: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}}, type: object}, ephemeral: {properties: {volumeClaimTemplate: {properties: {metadata: {type: object, properties: {annotations: {type: object, additionalProperties: {type: string}}, labels: {type: object, additionalProperties: {type: string}}}}, spec: {properties: {accessModes: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, dataSource: {properties: {apiGroup: {type: string}, kind: {type: string}, name: {type: string}}, required: [kind, name], type: object, x-kubernetes-map-type: atomic}, dataSourceRef: {properties: {apiGroup: {type: string}, kind: {type: string}, name: {type: string}, namespace: {type: string}}, required: [kind, name], type: object}, resources: {properties: {limits: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}, requests: {additionalProperties: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, type: object}}, type: object}, selector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, storageClassName: {type: string}, volumeAttributesClassName: {type: string}, volumeMode: {type: string}, volumeName: {type: string}}, type: object}}, required: [spec], type: object}}, type: object}, fc: {properties: {fsType: {type: string}, lun: {format: int32, type: integer}, readOnly: {type: boolean}, targetWWNs: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, wwids: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, type: object}, flexVolume: {properties: {driver: {type: string}, fsType: {type: string}, options: {additionalProperties: {type: string}, type: object}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}}, required: [driver], type: object}, flocker: {properties: {datasetName: {type: string}, datasetUUID: {type: string}}, type: object}, gcePersistentDisk: {properties: {fsType: {type: string}, partition: {format: int32, type: integer}, pdName: {type: string}, readOnly: {type: boolean}}, required: [pdName], type: object}, gitRepo: {properties: {directory: {type: string}, repository: {type: string}, revision: {type: string}}, required: [repository], type: object}, glusterfs: {properties: {endpoints: {type: string}, path: {type: string}, readOnly: {type: boolean}}, required: [endpoints, path], type: object}, hostPath: {properties: {path: {type: string}, type: {type: string}}, required: [path], type: object}, image: {properties: {pullPolicy: {type: string}, reference: {type: string}}, type: object}, iscsi: {properties: {chapAuthDiscovery: {type: boolean}, chapAuthSession: {type: boolean}, fsType: {type: string}, initiatorName: {type: string}, iqn: {type: string}, iscsiInterface: {type: string}, lun: {format: int32, type: integer}, portals: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, targetPortal: {type: string}}, required: [targetPortal, iqn, lun], type: object}, name: {type: string}, nfs: {properties: {path: {type: string}, readOnly: {type: boolean}, server: {type: string}}, required: [server, path], type: object}, persistentVolumeClaim: {properties: {claimName: {type: string}, readOnly: {type: boolean}}, required: [claimName], type: object}, photonPersistentDisk: {properties: {fsType: {type: string}, pdID: {type: string}}, required: [pdID], type: object}, portworxVolume: {properties: {fsType: {type: string}, readOnly: {type: boolean}, volumeID: {type: string}}, required: [volumeID], type: object}, projected: {properties: {defaultMode: {format: int32, type: integer}, sources: {items: {properties: {clusterTrustBundle: {properties: {labelSelector: {properties: {matchExpressions: {items: {properties: {key: {type: string}, operator: {type: string}, values: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}}, required: [key, operator], type: object}, type: array, x-kubernetes-list-type: atomic}, matchLabels: {additionalProperties: {type: string}, type: object}}, type: object, x-kubernetes-map-type: atomic}, name: {type: string}, optional: {type: boolean}, path: {type: string}, signerName: {type: string}}, required: [path], type: object}, configMap: {properties: {items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, downwardAPI: {properties: {items: {items: {properties: {fieldRef: {properties: {apiVersion: {type: string}, fieldPath: {type: string}}, required: [fieldPath], type: object, x-kubernetes-map-type: atomic}, mode: {format: int32, type: integer}, path: {type: string}, resourceFieldRef: {properties: {containerName: {type: string}, divisor: {anyOf: [{type: integer}, {type: string}], x-kubernetes-int-or-string: true, pattern: '^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$'}, resource: {type: string}}, required: [resource], type: object, x-kubernetes-map-type: atomic}}, required: [path], type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, podCertificate: {properties: {certificateChainPath: {type: string}, credentialBundlePath: {type: string}, keyPath: {type: string}, keyType: {type: string}, maxExpirationSeconds: {format: int32, type: integer}, signerName: {type: string}}, required: [signerName, keyType], type: object}, secret: {properties: {items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, name: {type: string}, optional: {type: boolean}}, type: object}, serviceAccountToken: {properties: {audience: {type: string}, expirationSeconds: {format: int64, type: integer}, path: {type: string}}, required: [path], type: object}}, type: object}, type: array, x-kubernetes-list-type: atomic}}, type: object}, quobyte: {properties: {group: {type: string}, readOnly: {type: boolean}, registry: {type: string}, tenant: {type: string}, user: {type: string}, volume: {type: string}}, required: [registry, volume], type: object}, rbd: {properties: {fsType: {type: string}, image: {type: string}, keyring: {type: string}, monitors: {items: {type: string}, type: array, x-kubernetes-list-type: atomic}, pool: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, user: {type: string}}, required: [monitors, image], type: object}, scaleIO: {properties: {fsType: {type: string}, gateway: {type: string}, protectionDomain: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, sslEnabled: {type: boolean}, storageMode: {type: string}, storagePool: {type: string}, system: {type: string}, volumeName: {type: string}}, required: [gateway, system, secretRef], type: object}, secret: {properties: {defaultMode: {format: int32, type: integer}, items: {items: {properties: {key: {type: string}, mode: {format: int32, type: integer}, path: {type: string}}, required: [key, path], type: object}, type: array, x-kubernetes-list-type: atomic}, optional: {type: boolean}, secretName: {type: string}}, type: object}, storageos: {properties: {fsType: {type: string}, readOnly: {type: boolean}, secretRef: {properties: {name: {type: string, default: ''}}, type: object, x-kubernetes-map-type: atomic}, volumeName: {type: string}, volumeNamespace: {type: string}}, type: object}, vsphereVolume: {properties: {fsType: {type: string}, storagePolicyID: {type: string}, storagePolicyName: {type: string}, volumePath: {type: string}}, required: [volumePath], type: object}}, required: [name], type: object}, type: array, x-kubernetes-list-map-keys: [name], x-kubernetes-list-type: map}}, type: object, x-kubernetes-validations: [{rule: '!has(self.restartPolicy)', message: 'the operator decides what restarts: remove restartPolicy, and use spec.recovery', fieldPath: .restartPolicy}]}}
                    type: object
              links:
                description: Communicators over ranks of several roles. Each is formed and verified before Ready.
                items:
                  required:
                  - name
                  - members
                  type: object
                  properties:
                    name:
                      description: The link's name. A rank gets the link with `ctx.link(name)`.
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - rule: self.matches('^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$')
                        message: must be at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end
                    members:
                      description: The roles that the link joins. The link's ranks are numbered from 0, in the order of this list.
                      items:
                        required:
                        - role
                        type: object
                        properties:
                          role:
                            description: The name of a role that has no `command`.
                            maxLength: 63
                            type: string
                          ranks:
                            items:
                              maximum: 4095
                              minimum: 0
                              type: integer
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: The ranks of that role that join the link, in this order. Defaults to all.
                            x-kubernetes-validations:
                            - rule: self.all(a, self.exists_one(b, a == b))
                              message: 'a rank is listed twice: list each once'
                      maxItems: 8
                      minItems: 2
                      type: array
                      x-kubernetes-validations:
                      - rule: self.all(a, self.exists_one(b, a.role == b.role))
                        message: 'a role is a member twice: list all its ranks in one member'
                    backend:
                      enum:
                      - nccl
                      - gloo
                      - ray
                      type: string
                      description: Defaults to `nccl` if every member's role uses it, and to `gloo` otherwise.
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - rule: self.all(a, self.exists_one(b, a.name == b.name))
                  message: 'two links have the same name: give each its own'
              topologyKeys:
                description: Node label keys, from the largest domain to the smallest, such as a zone and then a rack. Pods whose nodes share these labels get adjacent ranks.
                items:
                  maxLength: 317
                  type: string
                  x-kubernetes-validations:
                  - rule: self.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') && !self.matches('^[^/]{254,}/.*$')
                    message: 'must be a label key: an optional lower-case domain and ''/'', then at most 63 letters, digits, ''-'', ''_'' or ''.'', with a letter or digit at each end'
                maxItems: 16
                type: array
              verification:
                type: object
                description: Performance that the group must reach before it is Ready. The results of the test collectives are always checked.
                default: {}
                properties:
                  minBusBandwidth:
                    x-kubernetes-int-or-string: true
                    maxLength: 32
                    description: The minimum bus bandwidth of a large all-reduce, in bytes per second, such as `100G`. A role that is slower does not become Ready, and the status names the slow node.
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self >= 0 : self.matches(''^([0-9]+([.][0-9]+)?)([kMGT]|[KMGT]i)?$'')'
                      message: must be bytes per second, as a number with an optional suffix, such as 100G or 512Mi
              recovery:
                type: object
                description: What happens when a rank, a pod or a node fails.
                default: {}
                properties:
                  maxRestarts:
                    description: How many failures the group recovers from. The next one makes it Failed. `status.restarts` holds the count.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    default: 3
                  failOnExitCodes:
                    description: Exit codes of `command` that fail the group at once, without a restart.
                    items:
                      maximum: 255
                      minimum: 1
                      type: integer
                    maxItems: 255
                    type: array
                  hangTimeoutSeconds:
                    description: How long ranks may wait for another, as in a collective, before that is a failure.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 600
                  stallTimeoutSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: A job in which no rank ends a step or begins a collective for this long has failed. That includes the time before its first step. By default a stall is only reported.
                  standby:
                    description: 'Keep standby processes, with torch already imported, to replace failed ranks faster: one in each pod of a warm role, or on NCCL one for each rank. They use host memory, but no GPU memory. Jobs have none.'
                    type: boolean
                    default: true
                  healthyAfterSeconds:
                    description: When a warm group has been Ready for this long, `status.restarts` is reset to 0. For a job, see `resetRestartsAfterSeconds`.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 600
                  resetRestartsAfterSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: When a job has run for this long without a failure, `status.restarts` is reset to 0. By default it never is. Set it well above `hangTimeoutSeconds`, or a job that always hangs is restarted for ever.
                  shrinkAfterSeconds:
                    description: How long an elastic role waits for a missing pod before it goes on without it.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    default: 30
                  leaseSeconds:
                    description: In a role with `spares` or `minReplicas`, how long a pod's ranks may run without contact with the head. The role goes on without the pod 2 s after that. A shorter time recovers sooner from a lost node, and a longer one outlasts longer faults of the network.
                    maximum: 30
                    minimum: 5
                    type: integer
                    default: 10
                  avoidNodeAfterFailures:
                    maximum: 100
                    minimum: 1
                    type: integer
                    description: Keep the group off a node that has caused this many failures of one kind, which no other node has. By default no node is avoided. Removing this field clears `status.avoidedNodes`.
                  onStraggler:
                    description: With `Replace`, a spare takes over from a pod whose rank keeps the others waiting.
                    enum:
                    - Report
                    - Replace
                    type: string
                    default: Report
                  snapshots:
                    required:
                    - memory
                    type: object
                    description: Keep recent snapshots of a script's `kc.State` in the pods' memory, so that a failure loses seconds of training.
                    properties:
                      memory:
                        x-kubernetes-int-or-string: true
                        maxLength: 32
                        description: The most that each worker pod holds, such as `64Gi`. It is added to the pod's memory request and limit, so changing it replaces the pods. A pod needs twice `copies` times its share of the state.
                        x-kubernetes-validations:
                        - rule: 'type(self) == int ? self > 0 : self.matches(''^([0-9]+([.][0-9]+)?)([kMGT]|[KMGT]i)?$'') && self.matches(''[1-9]'')'
                          message: must be more than 0 bytes, as a number with an optional suffix, such as 64Gi
                      copies:
                        description: How many pods hold each part of a snapshot, with the one that made it. They are on different nodes if the role has that many.
                        maximum: 8
                        minimum: 1
                        type: integer
                        default: 2
              timeouts:
                type: object
                description: Time limits for starting, running and stopping the group.
                default: {}
                properties:
                  provisioningSeconds:
                    description: How long the pods may take to run and join Ray. After that the group gets the `Stalled` condition. It still becomes Ready once the cause is fixed.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 900
                  rendezvousSeconds:
                    description: How long the ranks may take to connect to each other and pass verification.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 120
                  teardownSeconds:
                    description: How long a graceful shutdown of the ranks and pods may take, on top of a job's stop time. After that the pods are deleted by force.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    default: 30
                  stopSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'A job''s stop time: how long its ranks get from SIGTERM to SIGKILL, to save their work, when it is preempted, suspended, replaced or deleted. Defaults to `terminationGracePeriodSeconds` in the role''s template, or without that to half of `teardownSeconds`. A warm role has none. Pods keep the grace period that they were created with, so a value raised later does not give more time to a pod that Kubernetes stops.'
                  runSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: How long a job may run, from `status.startTime` and through all its restarts. After that it is stopped, with its stop time, and is Failed with the reason `DeadlineExceeded`.
              suspend:
                description: Delete the pods until this is false again. The ranks lose their state. On resuming, a job's `command` runs again from its beginning, and has to load its own checkpoint.
                type: boolean
                default: false
              idleSuspendSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: Delete the pods of a warm group that has had no call for this long. The ranks lose their state. The group resumes when a client connects or calls.
              releaseAfterFinishedSeconds:
                description: How long the pods are kept after the group has succeeded or failed, for example to read their logs. The CollectiveGroup itself stays until you delete it.
                maximum: 2147483647
                minimum: 0
                type: integer
                default: 0
            x-kubernetes-validations:
            - rule: '!has(self.links) || self.links.all(l, l.members.all(m, self.workers.exists(w, w.role == m.role)))'
              message: 'a member names a role that the group lacks: use a role from workers'
              fieldPath: .links
            - rule: '!has(self.links) || self.links.all(l, l.members.all(m, self.workers.all(w, w.role != m.role || !has(w.command))))'
              message: 'only warm roles can be linked: remove the member, or its role''s command'
              fieldPath: .links
            - rule: '!has(self.links) || self.links.all(l, l.members.all(m, self.workers.all(w, w.role != m.role || !has(m.ranks) || size(m.ranks) == 0 || m.ranks.max() < w.replicas * (has(w.ranksPerPod) ? w.ranksPerPod : has(w.gpu) ? w.gpu.count : 1))))'
              message: 'a member lists a rank that its role lacks: ranks go from 0 to replicas * ranksPerPod - 1'
              fieldPath: .links
            - rule: '!has(self.links) || self.links.all(l, l.members.all(m, self.workers.all(w, w.role != m.role || !has(w.minReplicas) || !has(m.ranks) || size(m.ranks) == 0 || m.ranks.max() < w.minReplicas * (has(w.ranksPerPod) ? w.ranksPerPod : has(w.gpu) ? w.gpu.count : 1))))'
              message: 'a member lists a rank that its role lacks at minReplicas: list lower ones, or none'
              fieldPath: .links
            - rule: '!has(self.links) || self.links.all(l, l.members.all(m, self.workers.all(w, w.role != m.role || !has(l.backend) || l.backend != ''nccl'' || has(w.gpu) && (has(w.ranksPerPod) ? w.ranksPerPod : has(w.gpu) ? w.gpu.count : 1) <= w.gpu.count)))'
              message: 'an nccl link needs a GPU for each rank: set gpu.count in its roles, or use backend gloo'
              fieldPath: .links
            - rule: '!has(self.replicas) || size(self.workers) == 1'
              message: 'only a group of one role can be scaled: set replicas in workers'
              fieldPath: .replicas
            - rule: '!has(self.replicas) || self.workers.all(w, !has(w.minReplicas) || (self.replicas - w.minReplicas) >= 0 && (w.replicaStep < 1 || (self.replicas - w.minReplicas) % w.replicaStep == 0))'
              message: must be minReplicas, or that plus a multiple of replicaStep
              fieldPath: .replicas
            - rule: '!has(self.replicas) || self.workers.all(w, self.replicas * (has(w.ranksPerPod) ? w.ranksPerPod : has(w.gpu) ? w.gpu.count : 1) <= 4096)'
              message: 'a group holds at most 4096 ranks: lower replicas'
              fieldPath: .replicas
            - rule: '!has(self.recovery.onStraggler) || self.recovery.onStraggler != ''Replace'' || self.workers.exists(w, w.spares > 0)'
              message: 'only a spare can replace a straggler: set spares in a role, or use Report'
              fieldPath: .recovery.onStraggler
            - rule: '!has(self.idleSuspendSeconds) || self.workers.all(w, !has(w.command))'
              message: 'a job is never idle: remove idleSuspendSeconds, or every command'
              fieldPath: .idleSuspendSeconds
            - rule: '!has(self.timeouts.runSeconds) || self.workers.exists(w, has(w.command))'
              message: 'only a job has a deadline: remove runSeconds, or use idleSuspendSeconds'
              fieldPath: .timeouts.runSeconds
            - rule: '!has(self.recovery.resetRestartsAfterSeconds) || self.workers.exists(w, has(w.command))'
              message: 'this is for jobs: for a warm group, use healthyAfterSeconds'
              fieldPath: .recovery.resetRestartsAfterSeconds
            - rule: '!has(self.backend) || self.backend != ''nccl'' || self.workers.all(w, has(w.gpu))'
              message: 'backend nccl needs GPUs in every role: set gpu.count, or use backend gloo'
              fieldPath: .backend
            - rule: '(has(self.backend) && self.backend != ''nccl'') || self.workers.all(w, !has(w.gpu) || (has(w.ranksPerPod) ? w.ranksPerPod : has(w.gpu) ? w.gpu.count : 1) <= w.gpu.count)'
              message: 'nccl needs a GPU for each rank: lower ranksPerPod to gpu.count, raise gpu.count, or use backend gloo'
              fieldPath: .workers
            - rule: '!has(self.cpuPods) || self.workers.all(w, w.role != ''cpu-pods'')'
              message: 'cpu-pods names the CPU pods: choose another role'
              fieldPath: .workers
          status:
            type: object
            description: The state of the group, as the operator last observed it.
            properties:
              observedGeneration:
                description: The generation of the spec that the operator last acted on, or -1 before it has.
                type: integer
                default: -1
              phase:
                type: string
                description: '`Pending`, `Provisioning`, `Initializing`, `Ready`, `Recovering`, `Suspended`, `Succeeded`, `Failed` or `Terminating`.'
              conditions:
                description: The steps of initialization and teardown. `Ready` is true when a test collective returned the right values on every rank and all ranks are alive, or when the job has succeeded.
                items:
                  type: object
                  properties:
                    type:
                      description: '`Provisioned`, `RanksAssigned`, `RendezvousComplete`, `Initialized`, `Ready`, `Succeeded`, `PackagesInstalled`, `Admitted`, `Suspended`, `TornDown`, `Reconciling` or `Stalled`.'
                      type: string
                    status:
                      description: '`True`, `False` or `Unknown`.'
                      type: string
                    reason:
                      description: The reason for the condition's status, as one CamelCase word.
                      type: string
                    message:
                      description: The reason for the condition's status, as a sentence.
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When `status` last changed.
                    observedGeneration:
                      type: integer
                      description: The generation of the spec that this condition describes.
                  required:
                  - type
                  - status
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              rayCluster:
                type: string
                description: The name of the group's RayCluster.
              backend:
                type: string
                description: The backend in use.
              worldSize:
                description: The number of ranks in all roles together, as it is now.
                type: integer
              readyRanks:
                description: The number of ranks that are verified and alive.
                type: integer
              epoch:
                description: 'A number that rises each time a communicator is formed: at the start, after a failure and after a reset. It never repeats, and may skip numbers.'
                type: integer
              restarts:
                description: The number of failures that count toward `spec.recovery.maxRestarts`.
                type: integer
              workers:
                description: The state of each role, with its pods and their ranks.
                items:
                  type: object
                  properties:
                    role:
                      description: The role's name.
                      type: string
                    backend:
                      description: The backend that it uses.
                      type: string
                    job:
                      type: boolean
                      description: True if its pods run a `command`. It still holds while a changed spec replaces them.
                    worldSize:
                      description: Its number of ranks. For an elastic role, as it is now.
                      type: integer
                    epoch:
                      description: The epoch in which the role's current communicator was formed.
                      type: integer
                    masterAddress:
                      type: string
                      description: The rendezvous address, on rank 0, as `ip:port`.
                    pods:
                      description: The role's pods, and the ranks that each one runs.
                      items:
                        type: object
                        properties:
                          name:
                            description: The pod's name.
                            type: string
                          node:
                            description: The node that runs it.
                            type: string
                          firstRank:
                            description: The pod's lowest rank. Its other ranks follow consecutively.
                            type: integer
                      type: array
                    spares:
                      items:
                        type: object
                        properties:
                          name:
                            description: The pod's name.
                            type: string
                          node:
                            description: The node that runs it.
                            type: string
                          ready:
                            description: Whether it has passed its check, and waits.
                            type: boolean
                          message:
                            type: string
                            description: Why its check has failed.
                      type: array
                      description: 'Its pods that have a node and hold no rank: spares, and those that it may grow with.'
                    minReplicas:
                      type: integer
                      description: With spares or `minReplicas`, the fewest pods on which it can run. It still applies while a changed spec replaces these pods.
                    hangDetection:
                      type: boolean
                      description: Whether hangs are detected, which needs torch's flight recorder to count this role's collectives. If false, a hang lasts until torch's own timeout, and no rank is named. Absent until the role is verified.
                    stopSeconds:
                      type: integer
                      description: The time from SIGTERM to SIGKILL that its running job gets, if the spec gives one. It still applies while a changed spec replaces these pods.
                    stopped:
                      type: boolean
                      description: True once the coordinator has confirmed that the role's ranks have ended for good.
                type: array
              cpuPods:
                type: object
                description: The state of the CPU pods, if the spec has any.
                properties:
                  ready:
                    description: How many CPU pods are ready.
                    type: integer
                  message:
                    type: string
                    description: What is wrong with one that is not, if that is known.
              links:
                description: The state of each link.
                items:
                  type: object
                  properties:
                    name:
                      description: The link's name.
                      type: string
                    backend:
                      description: The backend that it uses.
                      type: string
                    worldSize:
                      description: Its number of ranks.
                      type: integer
                    ready:
                      description: Whether it is formed and verified.
                      type: boolean
                    epoch:
                      description: The epoch in which the link's current communicator was formed.
                      type: integer
                    masterAddress:
                      type: string
                      description: The rendezvous address, on the link's rank 0, as `ip:port`.
                    transport:
                      type: string
                      description: 'On the `ray` backend, what carries its tensors between pods: `Gloo` or `Ray`.'
                type: array
              verification:
                type: object
                description: What the test collectives measured when the group was formed.
                properties:
                  firstCollectiveSeconds:
                    type: number
                    description: How long the first collective took.
                  latencySeconds:
                    type: number
                    description: How long a small all-reduce takes, after the first collective.
                  busBandwidth:
                    type: integer
                    description: The bus bandwidth of a large all-reduce, in bytes per second.
                  transport:
                    type: string
                    description: The transport between hosts. NCCL has `IB` for InfiniBand and RoCE, `Socket` for TCP, `MNNVL`, or a plugin's name. The `ray` backend has `Gloo` or `Ray` between pods. Several are joined by commas. Absent on one host, and on the `gloo` backend.
              lastFailure:
                type: object
                description: 'The root cause of the latest failure: the rank that failed first, and not the ranks that failed because of it.'
                properties:
                  role:
                    type: string
                    description: The role of the rank that failed first.
                  rank:
                    type: integer
                    description: The rank that failed first. Absent when no single rank caused the failure.
                  pod:
                    type: string
                    description: The pod in which it happened.
                  node:
                    type: string
                    description: That pod's node.
                  reason:
                    description: What happened, in one CamelCase word.
                    type: string
                  message:
                    description: What happened, in a sentence.
                    type: string
                  logTail:
                    description: The end of the rank's output, kept here because the pod may be gone.
                    type: string
                  exitCode:
                    type: integer
                    description: The exit code of the process, if it ended.
                  time:
                    format: date-time
                    type: string
                    description: When it happened.
                  lostSeconds:
                    type: number
                    description: 'In `failures`: the time from the last step that was kept to the start of the next, or without steps until the role was ready again. Absent until that is known.'
              failures:
                description: The last ten failures, newest first, without their logs.
                items:
                  type: object
                  properties:
                    role:
                      type: string
                      description: The role of the rank that failed first.
                    rank:
                      type: integer
                      description: The rank that failed first. Absent when no single rank caused the failure.
                    pod:
                      type: string
                      description: The pod in which it happened.
                    node:
                      type: string
                      description: That pod's node.
                    reason:
                      description: What happened, in one CamelCase word.
                      type: string
                    message:
                      description: What happened, in a sentence.
                      type: string
                    logTail:
                      description: The end of the rank's output, kept here because the pod may be gone.
                      type: string
                    exitCode:
                      type: integer
                      description: The exit code of the process, if it ended.
                    time:
                      format: date-time
                      type: string
                      description: When it happened.
                    lostSeconds:
                      type: number
                      description: 'In `failures`: the time from the last step that was kept to the start of the next, or without steps until the role was ready again. Absent until that is known.'
                type: array
              avoidedNodes:
                items:
                  type: string
                type: array
                description: The nodes that the group stays off, after `spec.recovery.avoidNodeAfterFailures`.
              packages:
                type: object
                description: The exact versions of the installed packages, which every later pod gets too.
                properties:
                  fromSpec:
                    description: The `spec.packages` that are installed. After a change that fails, the ones before it.
                    items:
                      type: string
                    type: array
                  added:
                    description: The requirements that `group.install` has added.
                    items:
                      type: string
                    type: array
                  roles:
                    description: What these were resolved to, for each role whose image lacks any of it.
                    items:
                      type: object
                      properties:
                        role:
                          description: The role's name.
                          type: string
                        pins:
                          description: All that its pods have on top of their image, each as `name==version` or `name @ URL`.
                          items:
                            type: string
                          type: array
                    type: array
                  specHash:
                    type: string
                    description: The `status.specHash` of the pods that they were resolved in. For other pods they are resolved again.
              progress:
                type: object
                description: The training's step, speed and goodput, at most a minute old. Absent before the first step or stall.
                properties:
                  role:
                    description: 'The role that these figures describe: the first in the spec that has made a step.'
                    type: string
                  time:
                    format: date-time
                    type: string
                    description: When they were taken.
                  step:
                    type: integer
                    description: The number of steps that are done.
                  snapshotStep:
                    type: integer
                    description: The step of the latest snapshot that all ranks know to be whole.
                  stepSeconds:
                    type: number
                    description: The median time of the latest steps.
                  waitingPercent:
                    type: integer
                    description: The share of a step in which the usual rank waits for a slower one.
                  memory:
                    type: integer
                    description: The resident memory of the rank that has the most, in bytes.
                  gpuMemory:
                    type: integer
                    description: The GPU memory that torch has reserved on the rank that has the most, in bytes.
                  goodputPercent:
                    type: integer
                    description: The share of a job's time that went into steps that were kept. Time in a queue, or suspended, is left out.
                  straggler:
                    type: object
                    description: The rank that the others wait for, for as long as they do.
                    properties:
                      role:
                        description: The role of the rank that the others wait for.
                        type: string
                      rank:
                        description: That rank.
                        type: integer
                      pod:
                        description: Its pod.
                        type: string
                      node:
                        description: That pod's node.
                        type: string
                      slowdownPercent:
                        description: How much longer it makes each step.
                        type: integer
                      at:
                        type: string
                        description: The line in which it spends the extra time, as `data.py:88`. Absent if none stands out, as with a slow GPU.
                      since:
                        format: date-time
                        type: string
                        description: When it was found.
                  stall:
                    type: object
                    description: Present while no rank of a job ends a step or begins a collective.
                    properties:
                      since:
                        format: date-time
                        type: string
                        description: When a rank last ended a step or began a collective.
                      message:
                        description: The line at which each rank is.
                        type: string
                      stacks:
                        description: The ranks' stacks, with the rarest first.
                        type: string
              history:
                type: object
                description: When each attempt ran. `kubectl collective history` shows it.
                properties:
                  startTime:
                    format: date-time
                    type: string
                    description: When the operator began to run this spec.
                  queuedSeconds:
                    description: For how long it has been in a queue or suspended since then, up to `queuedSince`.
                    type: number
                  queuedSince:
                    format: date-time
                    type: string
                    description: Since when it is in a queue or suspended, if it is.
                  attempts:
                    description: Each role's last ten epochs, oldest first.
                    items:
                      type: object
                      properties:
                        role:
                          description: The role.
                          type: string
                        epoch:
                          description: Its epoch.
                          type: integer
                        startTime:
                          format: date-time
                          type: string
                          description: When it began to form.
                        readyTime:
                          format: date-time
                          type: string
                          description: When it was ready, or its job's processes were started.
                        endTime:
                          format: date-time
                          type: string
                          description: When it ended.
                        outcome:
                          type: string
                          description: '`Succeeded`, `Stopped`, or the reason of the failure that ended it.'
                        queuedSeconds:
                          description: The group's `queuedSeconds` when it began.
                          type: number
                        fromStep:
                          type: integer
                          description: The steps that were done before it, as in the checkpoint that it loaded.
                        toStep:
                          type: integer
                          description: The steps that were done when it was last seen.
                        savedStep:
                          type: integer
                          description: The last step after which it wrote something with `torch.save`.
                        savedStepTime:
                          format: date-time
                          type: string
                          description: When that step ended.
                        firstStepTime:
                          format: date-time
                          type: string
                          description: When its first step began.
                        lastStepTime:
                          format: date-time
                          type: string
                          description: When its last step ended.
                        trainingSeconds:
                          type: number
                          description: The time in its steps, without the pauses between them.
                    type: array
                  earlier:
                    description: The sum of each role's attempts before those.
                    items:
                      type: object
                      properties:
                        role:
                          description: The role.
                          type: string
                        count:
                          description: How many of its attempts are no longer listed.
                          type: integer
                        endTime:
                          format: date-time
                          type: string
                          description: When the last of them ended.
                        seconds:
                          type: object
                          description: Where their time went.
                          properties:
                            queue:
                              description: Seconds in a queue, or suspended.
                              type: number
                            pods:
                              description: Seconds waiting for pods, or in a back-off.
                              type: number
                            formation:
                              description: Seconds connecting and verifying the ranks, and stopping the attempt before.
                              type: number
                            startup:
                              description: Seconds from the start of the command to its first step.
                              type: number
                            training:
                              description: Seconds in steps that were kept.
                              type: number
                            redone:
                              description: Seconds in steps that a later attempt had to do again.
                              type: number
                            pauses:
                              description: Seconds between steps, as for evaluations and checkpoints.
                              type: number
                            other:
                              description: Seconds after the last step, as in a hang, or running with no steps at all.
                              type: number
                    type: array
                  savedLogs:
                    description: The attempts whose output outlives their pods.
                    items:
                      type: object
                      properties:
                        role:
                          description: The role.
                          type: string
                        epoch:
                          description: The attempt's epoch.
                          type: integer
                        secret:
                          description: The Secret that holds the end of its output.
                          type: string
                    type: array
              runs:
                items:
                  type: object
                  properties:
                    role:
                      description: The role on which it runs.
                      type: string
                    id:
                      description: Identifies the run. Its command finds this in `TORCHELASTIC_RUN_ID`.
                      type: string
                    command:
                      description: The first 200 characters of the command.
                      type: string
                    state:
                      description: '`Queued`, `Running`, `Succeeded`, `Failed`, `TimedOut`, `Stopped`, or `Lost` if the coordinator was lost first.'
                      type: string
                    startTime:
                      format: date-time
                      type: string
                      description: When it began to run, or until then, when it was queued.
                    completionTime:
                      format: date-time
                      type: string
                      description: When it ended.
                    message:
                      type: string
                      description: Why it did not succeed.
                    rank:
                      type: integer
                      description: The rank that failed first.
                    exitCode:
                      type: integer
                      description: The exit code of the command, if it ended by itself.
                    logTail:
                      type: string
                      description: The end of the failed rank's output, kept here because the pod may be gone.
                type: array
                description: Each role's latest `kubectl collective run --detach`, and how it ended.
              specHash:
                type: string
                description: A hash of the spec fields that cannot change without replacing the pods.
              startTime:
                format: date-time
                type: string
                description: When a job's first attempt started. It is cleared while the job is suspended or queued.
              leaseExpiryTime:
                format: date-time
                type: string
                description: Until when a job's ranks may have been running in a pod that is gone from the API server. A new coordinator starts no attempt before then.
              completionTime:
                format: date-time
                type: string
                description: When the group reached the phase `Succeeded` or `Failed`.
              coordinator:
                type: object
                description: How to reach the coordinator, and which epochs it may use.
                properties:
                  pod:
                    description: The head pod.
                    type: string
                  address:
                    description: Where the coordinator listens, as `ip:port`.
                    type: string
                  secret:
                    description: The name of the Secret that holds the group's access token, under the key `token`.
                    type: string
                  instance:
                    description: Identifies the coordinator process. It changes when the process restarts.
                    type: string
                  firstEpoch:
                    description: The first epoch that this instance may use.
                    type: integer
                  epochLimit:
                    description: The last epoch that this instance may use. The next instance starts after it, so no epoch repeats.
                    type: integer
                  charged:
                    description: How many of the failures that this instance has reported are already counted in `status.restarts`.
                    type: integer
                  recoveries:
                    description: How many of the recoveries that this instance has reported already have their Event.
                    type: integer
              secretUid:
                type: string
                description: The uid of the token's Secret, by which the operator notices that it was deleted.
            default: {}
{{- end }}
