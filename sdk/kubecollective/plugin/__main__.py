"""`python -m kubecollective.plugin` is `kubectl collective`."""

from kubecollective.plugin.cli import main

main()
