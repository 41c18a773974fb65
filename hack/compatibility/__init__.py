"""The compatibility gate: compares this checkout with the release. See docs/compatibility.md."""
