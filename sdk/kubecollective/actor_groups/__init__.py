"""The caller's side of groups on plain Ray. `kubecollective_worker.plain_ray` runs them."""
