"""The head does not grow with the number of calls."""

import time

import kubecollective as kc


def test_the_head_keeps_no_more_than_a_thousand_task_records(local_group):
    def records(_):
        from ray._private.state import state

        return len(state._get_all_task_events())

    with kc.connect() as group:  # A new client, to which no earlier test's loss is news.
        for _ in range(400):  # Each is a task on each of three ranks.
            group.run(lambda _: None)
        time.sleep(2)  # Ray sends its records once a second.
        assert group.rank(0).run(records) <= 1000
