"""An unchanged job's progress, straggler and profile, on NCCL."""

from tests import training_checks
from tests.local_groups import start_on_nccl


def test_its_straggler_is_named_and_it_can_be_profiled(rehearsal, tmp_path):
    spec = training_checks.spec(tmp_path, gpu={"count": 1})
    with start_on_nccl(spec, rehearsal, host_per_rank=True, output=None) as group:
        training_checks.names_the_straggler_until_it_ends(group, tmp_path)
        events = training_checks.profiles_both_ranks(group, tmp_path)
        assert all(rank.gpu_memory for rank in group.progress())
        if not rehearsal:
            kernels = [each for each in events if each.get("cat") == "kernel"]
            assert len({each["pid"] for each in kernels if "nccl" in each["name"]}) == 2
            (tmp_path / "slow-gpu-0").touch()
            slow = training_checks.progress(group, lambda each: each.straggler, "the slow GPU")
            assert slow.straggler.rank == 0
            print(slow.straggler.describe())
