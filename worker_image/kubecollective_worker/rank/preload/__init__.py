"""Keeps the process of a command's next start waiting, with the script's libraries imported.

That process is the user's own command, held in `sitecustomize` before Python opens the script. So
its arguments, `__main__`, signals and exit code are Python's own doing, and nothing is forked.

    starter         starts the waiting process, and releases it or starts cold. It runs in the agent
    folder          the files through which the two talk
    record          notes what a running script imports
    waiting         repeats those imports, for as far as that is safe, and waits
    variable_reads  the environment variables that an import reads
    guards          the rest that makes an import unsafe
    staleness       what may have changed while it waited
    own_code        which edits of the user's files matter

All but the first run in the user's Python before the script, and use only the standard library.
"""
