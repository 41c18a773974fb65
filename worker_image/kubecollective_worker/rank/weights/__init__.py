"""`kc.send_weights` and `kc.receive_weights`: one model's weights, from one role to another.

    update    the functions that users call, and the order of an update's steps
    tensors   finds a model's tensors, and the blocks of each that this rank holds
    plan      compares the ranks' models, and decides who sends what. It does no I/O
    transfer  the collectives on the link
    waiting   waits for them, also where Gloo would not notice that the link has ended
    gather    brings the shards of senders outside the link to one that is in it
    guard     keeps a model that holds half an update from running

Each sender in the link sends its own shards. Only `gather` uses a role's own process group.
"""
