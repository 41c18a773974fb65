"""`kc.State`: takes snapshots of a script's objects between steps, and restores them.

    state         the class that users call
    trainers      the same for the callbacks of trainers
    batches       the same samples in each step, at any world size
    loop          what happens before the first step, between steps, and at a planned stop
    pace          how often that is
    start         chooses between a snapshot and a checkpoint
    restore       finds and checks the snapshots in the stores
    writer        takes a snapshot into the pod's store
    plan          which rank stores what, and whether that fits
    sharing       finds what all ranks have in common
    staging       copies tensors into the store's memory
    reader        reads a snapshot from the stores
    checkpoints   durable checkpoints
    capture       turns objects into named tensors
    loading       and back
    fingerprints  quick checksums, on the device that has the data
    generators    the random generators, as one more object
    world         the ranks' own collectives

Every rank makes the same decisions, because each is made from values that a collective has agreed.
"""
