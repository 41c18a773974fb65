"""The IPython extension: `%load_ext kubecollective`, then `%%ranks NAME`."""
