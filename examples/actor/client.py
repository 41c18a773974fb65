"""Call the actors of group.yaml. Run it twice: the total grows, since the actors outlive it."""

import kubecollective as kc

with kc.connect("tally") as group:
    print("subtotals:", group.call("add", [1, 2, 3, 4]))
    print("total:", group.call("total")[0])
