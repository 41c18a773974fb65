"""The process in a group's head pod that forms its roles and links, and recovers them.

`state_machine` and `diagnosis` decide, and are pure. `coordinator`, the runners and `epoch` act on
their decisions, through the interface in `actor_runtime`. `server` has the HTTP routes.
"""
