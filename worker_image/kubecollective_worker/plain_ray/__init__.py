"""Collective groups over the user's own actors, on any Ray cluster.

A *step* is a message that is queued among the actor's own methods: one part of a formation, or a
call. A *control message* reaches the actor even while it is busy.

The caller's side is `kubecollective.actor_groups`. One registry actor for each Ray namespace does
what a CollectiveGroup's coordinator does:

    registry       holds the namespace's groups, and a sequencer for each
    group          forms one group, sends its calls to the actors, and forms it again
    channel        sends steps to one actor, in order

In each of the user's actors:

    dispatch       receives the registry's steps and control messages
    member         one rank of one group, around `rank.core`
    default_group  shares torch's default process group among the actor's groups
    executor       runs calls in a process that has modules and an event loop of its own
    capture        collects what a call prints
"""
