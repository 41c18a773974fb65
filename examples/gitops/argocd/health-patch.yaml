# kubectl patch configmap argocd-cm --namespace argocd --patch-file health-patch.yaml
data:
  resource.customizations.health.kubecollective.io_CollectiveGroup: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator to see this spec."}
    end

    local holds = {}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.status == "True" then
        holds[condition.type] = condition.reason .. ": " .. condition.message
      end
    end

    if holds.Stalled then
      return {status = "Degraded", message = holds.Stalled}
    elseif holds.Reconciling then
      return {status = "Progressing", message = holds.Reconciling}
    elseif holds.Ready then
      return {status = "Healthy", message = holds.Ready}
    elseif status.phase ~= "Suspended" then
      return {status = "Progressing", message = "Waiting for the operator."}
    elseif obj.spec.suspend then
      return {status = "Suspended", message = "spec.suspend is set."}
    end
    -- Git did not ask for this, and a sync must not wait for it to end.
    return {status = "Healthy", message = "Idle. It resumes when a client connects."}
