"""`planner launch`, on scripts that never mention planner. Each is compared with its own plain run."""

import importlib
import json
import runpy
import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from planner.patches import after_import
from tests.support.launched import GAN, write
from tests.support.parity import assert_same


def same_as_plain(launch, body, flags="", tolerance=1e-5):
    """The script leaves what is to be compared in `result`. It must have stepped on both workers."""
    write("torch.manual_seed(0)\n" + textwrap.dedent(body) + "\ntorch.save(result, 'result.pt')")
    runpy.run_path("train.py", run_name="__main__")
    expected = torch.load("result.pt")
    Path("result.pt").unlink()
    ran = launch(None, f"--record run {flags}")
    assert ran.status == 0, ran.err
    assert_same(torch.load("result.pt"), expected, tolerance)
    events = json.loads(Path("run/timeline.json").read_text())["events"]
    assert {event["device"] for event in events if event["kind"] == "backward"} == {"w0", "w1"}
    return ran


def test_a_loop_with_a_teacher_a_trained_loss_and_an_evaluation_first(launch, planner):
    ran = same_as_plain(
        launch,
        """
        class Loss(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = nn.Parameter(torch.ones(()))

            def forward(self, output, target):
                return F.mse_loss(output * self.scale, target)

        teacher, model, criterion = Net(width=64), Net(), Loss()
        first = model(torch.randn(4, 8)).detach(), teacher(torch.randn(4, 8)).detach()
        optimizer = torch.optim.AdamW([*criterion.parameters(), *model.parameters()])
        compiled = torch.compile(model, backend="eager")
        train(lambda x, _: criterion(target=teacher(x).detach(), output=compiled(x)), optimizer)
        torch.save(model, "whole.pt")
        result = first, model.state_dict(), criterion.state_dict(), optimizer.state_dict()["state"]
        """,
    )
    assert ran.err.count("Parallelizing") == 2 and "teacher too, for inference" in ran.err and not ran.out
    assert b"planner" not in Path("whole.pt").read_bytes()
    assert type(sys.modules["__main__"].model.a.weight) is torch.nn.Parameter
    assert "Measured step" in planner("report run --time-limit 0").out


STEPPED = """
class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.losses = Net(), Net(width=7), []

    def training_step(self, x, index):
        loss = F.mse_loss(self.decoder(self.encoder(x)), x) * weight
        {extra}
        return loss

model, weight = Coder(), 1.0
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for index in range(4):
    weight = 2.0 if index == 3 else weight
    def closure():
        optimizer.zero_grad()
        model.training_step(torch.randn(4, 8), index).backward()
    optimizer.step(closure)
result = model.state_dict(), model.losses
"""


def test_a_training_step_that_only_computes_is_parallelized_whole(launch):
    ran = same_as_plain(launch, STEPPED.format(extra=""))
    assert ran.err.startswith("Parallelizing Coder") and "Warning" not in ran.err


def test_of_a_training_step_that_logs_the_largest_child_is_parallelized(launch):
    ran = same_as_plain(launch, STEPPED.format(extra="self.losses.append(loss.item())"))
    assert "only the largest is parallelized: encoder, with 53%" in ran.err and "--model" in ran.err


def test_both_nets_of_a_gan_are_parallelized_and_recorded(launch):
    ran = same_as_plain(launch, GAN)
    assert ran.err.count("Parallelizing") == 2 and "Warning" not in ran.err
    assert "Parallelizing Net (maker), for inference" in ran.err and "maker trains now, and is planned again" in ran.err
    assert len(json.loads(Path("run/maker/plan.json").read_text())["stages"]) == 2
    ran = launch(None, "--checkpoint kept")
    assert ran.status == 1 and "cannot resume this script: it trains a second model, maker" in ran.err


def test_only_the_named_models_are_parallelized(launch):
    ran = launch(GAN, "--model Net")
    assert ran.status == 1 and "--model Net fits several models: maker (144 parameters), critic (76" in ran.err
    assert "--model maker" in ran.err and "planner/frontend" not in ran.err
    ran = same_as_plain(launch, GAN, "--model maker --model Third")
    assert ran.err.count("Parallelizing") == 1 and "What the other AdamW trains runs in this process" in ran.err
    assert "The script called no module named Third" in ran.err
    ran = launch(None, "--model Third")
    assert ran.status == 0 and "Nothing was parallelized. The script called no module named Third" in ran.err


def test_copies_as_teachers_and_a_teacher_that_cannot_be_captured(launch):
    ran = same_as_plain(
        launch,
        """
        import copy

        class Odd(Net):
            def forward(self, x):
                return torch.from_numpy(super().forward(x).numpy())

        model, odd = Net(), Odd()
        average, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            last = copy.deepcopy(model)

            def loss_of(x, _):
                output = model(x)
                with torch.no_grad():
                    target = average(x) + odd(x) + last(x)
                return F.mse_loss(output, target)

            train(loss_of, optimizer, 1)
            for mean, weight in zip(average.parameters(), model.parameters()):
                mean.data.mul_(0.5).add_(weight.data, alpha=0.5)
        result = model.state_dict(), average.state_dict(), last.state_dict()
        """,
    )
    assert ran.err.count("Parallelizing") == 4, "of the copies in the loop, only the first is from before training"
    assert "runs in 2 pieces" in ran.err and "torch.from_numpy(super()" in ran.err
    assert json.loads(Path("run/average/plan.json").read_text())["profile"]["mode"] == "inference"


def test_accelerate_in_mixed_precision(launch):
    same_as_plain(
        launch,
        """
        from accelerate import Accelerator
        accelerator, model = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16"), Net()
        loader = torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
        autocasts = []
        model.register_forward_pre_hook(lambda *_: autocasts.append(torch.is_autocast_enabled("cpu")))
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        result = accelerator.get_state_dict(model)
        """,
        tolerance=5e-4,
    )
    assert sys.modules["__main__"].autocasts == [True] * 4


def test_the_trainer_with_peft_saves_the_trained_adapter(launch):
    ran = same_as_plain(
        launch,
        """
        import peft, transformers
        from safetensors.torch import load_file
        config = transformers.GPT2Config(
            vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
        model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 6))]
        arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, max_steps=2)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        before = trainer.evaluate()["eval_loss"]
        loss = trainer.train().training_loss
        model.save_pretrained("adapter")
        result = before, loss, load_file("adapter/adapter_model.safetensors")
        """,
        tolerance=1e-6,
    )
    assert "Parallelizing PeftModelForCausalLM" in ran.err
    assert all(tensor.any() for tensor in load_file("adapter/adapter_model.safetensors").values())


def test_with_two_gpus_the_trainer_acts_as_on_one(launch):
    body = """
        import transformers
        arguments = transformers.TrainingArguments("out")
        assert arguments.device.type == "cpu"
        arguments._n_gpu = 2
        trainer = transformers.Trainer(Net(), arguments)
        print(arguments.train_batch_size, trainer.place_model_on_device)
    """
    with mock.patch("torch.cuda.device_count", return_value=2):
        assert launch(body).out == "8 False\n"


def test_a_library_is_met_when_the_script_imports_it(tmp_path, monkeypatch):
    (tmp_path / "launch_library.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    met, finders = [], list(sys.meta_path)
    with after_import("launch_library", lambda library: met.append(library.value) or [], "launch"):
        assert not met
        importlib.import_module("launch_library")
    assert met == [7] and sys.meta_path == finders


def test_the_script_is_run_as_python_would(launch, tmp_path):
    (tmp_path / "launch_neighbour.py").write_text("value = 7")
    body = "import launch_neighbour as n; print(__name__, sys.argv, sys.path[0], n.value); sys.exit(int(sys.argv[1]))"
    ran = launch(body, arguments="3 --stages -h -- x")
    assert ran[:2] == (3, f"__main__ ['train.py', '3', '--stages', '-h', '--', 'x'] {tmp_path} 7\n")
    assert "Nothing was parallelized. The script called no module" in launch(arguments="0").err
    assert launch("sys.exit('no data')")[::2] == (1, "no data\nNothing was parallelized.\n")
    assert launch("raise KeyboardInterrupt").status == 130
    ran = launch("Net()(torch.ones(3))")
    assert ran.status == 1 and 'train.py", line' in ran.err and "RuntimeError" in ran.err
    assert "planner/" not in ran.err and "launch/script.py" not in ran.err
    assert "Leave --record" in launch(flags="--verify 1 --record run").err
