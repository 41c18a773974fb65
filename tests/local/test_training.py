"""An unchanged job's progress, straggler, profile, stall and history. Its tests run in order."""

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests import training_checks
from tests.local_groups import plugin


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("job"), []
    spec = training_checks.spec(folder) | {"recovery": {"stallTimeoutSeconds": 40}}
    with kc.local(spec, output=lambda _, line: lines.append(line)) as group:
        yield group, folder, lines


def test_the_straggler_is_named_with_its_line_until_it_ends(job):
    training_checks.names_the_straggler_until_it_ends(*job[:2])


def test_a_profile_has_both_ranks(job):
    training_checks.profiles_both_ranks(*job[:2])


def test_a_stall_is_reported_then_fails_the_attempt_and_its_cost_is_known(job):
    training_checks.fails_for_a_stall_and_accounts_for_it(*job)


BEFORE_TORCH = """
import os, sys, time
def download():
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)
download()
import torch
time.sleep(45)
"""


@pytest.mark.slow
def test_a_script_shows_its_stack_before_torch_and_never_stalls_if_steps_are_not_counted(tmp_path):
    spec = {
        "env": [{"name": "KUBECOLLECTIVE_PROGRESS", "value": "0"}],
        "workers": [{"command": ["python", "-c", BEFORE_TORCH, str(tmp_path / "done")]}],
        "recovery": {"stallTimeoutSeconds": 40, "maxRestarts": 0},
    }
    with kc.local(spec) as group:
        wait_for(lambda: "in download" in plugin(group, "stacks"), "the script's stack")
        (tmp_path / "done").touch()
        assert group.wait("Succeeded", timeout=180).restarts == 0


TRAINER = """
import sys, torch, transformers as hf
config = hf.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
arguments = hf.TrainingArguments(
    sys.argv[1], max_steps=12, gradient_accumulation_steps=3, per_device_train_batch_size=2,
    eval_strategy="steps", eval_steps=4, save_steps=5, use_cpu=True, ddp_backend="gloo",
)
hf.Trainer(hf.GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data).train()
"""


@pytest.mark.slow
def test_the_steps_of_an_unchanged_hugging_face_trainer_are_its_own(tmp_path):
    spec = {"workers": [{"ranksPerPod": 2, "command": ["python", "-c", TRAINER, str(tmp_path)]}]}
    with kc.local(spec | {"recovery": {"maxRestarts": 0}}) as group:
        status = group.wait("Succeeded", timeout=300)
    (attempt,) = status.history.attempts
    assert (status.progress.step, attempt.from_step, attempt.saved_step) == (12, 0, 12)
