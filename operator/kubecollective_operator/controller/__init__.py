"""Decides when a group is reconciled: watches, the work queue, leader election and health."""
