"""`kubectl collective run` on a role with `preload`, and a job on transformers."""

import re

import pytest

import kubecollective as kc
from hack.waiting import wait_for
from tests.local_groups import plugin, preloaded

SCRIPT = """
import sys
early = "torch" in sys.modules
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor([{}]))
print("total", int(total), "preloaded", early)
"""


def test_the_second_run_is_preloaded_and_has_the_edit(tmp_path, monkeypatch):
    def run(value):
        (tmp_path / "train.py").write_text(SCRIPT.format(value))
        return re.findall("total.*", plugin(group, "run", "--", "python", "train.py"))

    monkeypatch.chdir(tmp_path)
    with kc.local({"workers": [{"ranksPerPod": 2, "preload": True}]}, timeout=240) as group:
        assert run(1) == ["total 2 preloaded False"] * 2
        preloaded(group.folder, "train.py", 2)
        assert group.run(lambda ctx: ctx.rank) == [0, 1]
        assert run(5) == ["total 10 preloaded True"] * 2


TRAINER = """
import os, pathlib, time, torch, transformers as hf
class Report(hf.TrainerCallback):
    def on_step_end(self, arguments, state, control, **_):
        if state.global_step == 2:
            print("process", os.getpid(), "has", float(model.lm_head.weight.detach().sum()))
        while state.global_step == 2 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(0.1)
            assert not pathlib.Path("fail").exists()
hf.set_seed(0)
config = hf.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
arguments = hf.TrainingArguments(
    "out", max_steps=3, use_cpu=True, ddp_backend="gloo", disable_tqdm=True
)
model = hf.GPT2LMHeadModel(config)
hf.Trainer(model, arguments, train_dataset=data, callbacks=[Report()]).train()
"""


@pytest.mark.slow
def test_a_hugging_face_trainer_is_preloaded_and_trains_the_same(tmp_path, monkeypatch):
    def reports(count):
        return (
            len(found := dict(re.findall(r"process (\d+) has (\S+)", "".join(lines)))) == count
            and found
        )

    (tmp_path / "train.py").write_text(TRAINER)
    monkeypatch.chdir(tmp_path)
    spec = {"workers": [{"ranksPerPod": 2, "command": ["python", "train.py"], "preload": True}]}
    lines = []
    with kc.local(spec, timeout=240, output=lambda _, line: lines.append(line)) as group:
        cold = wait_for(lambda: reports(2), "the first attempt", 240)
        waiting = preloaded(group.folder, "train.py", 2, set(map(int, cold)))
        (tmp_path / "fail").touch()
        both = wait_for(lambda: reports(4), "the second attempt", 240)
        assert group.wait("Succeeded", timeout=120).restarts == 1
    assert set(map(int, both.keys() - cold.keys())) == waiting
    assert len(set(both.values())) == 1
    (modules,) = re.findall(r"(\d+) modules were preloaded", "".join(lines))
    assert int(modules) > 2000
