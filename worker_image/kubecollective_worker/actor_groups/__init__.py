"""Collective groups over the user's own actors, on any Ray cluster.

In the caller:

    api         create, find and destroy
    handle      `run` and the rest, as the client has them

In the keeper, one actor for each Ray namespace, which plays the coordinator's part:

    keeper      the register of groups, and each group's sequencer
    ranks       forms one group, and forms it again
    line        the way to one actor

In each of the user's actors:

    entry       takes the keeper's steps in the actor's turn, and its orders at any time
    member      one seat: a communicator and an executor
    execution   what the executor does differently in a process that is not ours
    work        interrupts a step on whichever thread it runs
    capture     collects what a call prints
"""
