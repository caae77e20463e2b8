"""PolicyModule and PolicyDataModule under a user's own Trainer."""

import subprocess
import sys

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from flyvla import PolicyDataModule, PolicyModule, load_recipe
from flyvla.errors import UserError
from flyvla.loading import open_pilot
from flyvla.policy.serialization import load_policy
from flyvla.training.runner import train

pytestmark = pytest.mark.usefixtures("limit_rollout_steps")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["sft", "grpo", "rl"])
def recipe_and_stage(request):
    validation = f"stages.{request.param}.held_out={{samples: 4, episodes: 2}}"
    if request.param == "sft":
        return load_recipe("demo", [*request.getfixturevalue("small_overrides"), validation]), None
    if request.param == "grpo":
        overrides = [
            *request.getfixturevalue("freefly_overrides"),
            f"start={request.getfixturevalue('freefly_policy')}",
        ]
        return load_recipe("freefly-nano", [*overrides, validation]), "grpo"
    return load_recipe("openflyv2-nano-rl", [*request.getfixturevalue("rl_overrides"), validation]), None


def create_pair(recipe, stage=None):
    return PolicyModule.from_recipe(recipe, stage=stage), PolicyDataModule.from_recipe(recipe, stage=stage)


def create_trainer(**options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**defaults | {"enable_model_summary": False} | options)


def fit_module(recipe, stage=None, checkpoint=None, **options):
    module, datamodule = create_pair(recipe, stage)
    create_trainer(**options).fit(module, datamodule, ckpt_path=checkpoint)
    return module


class StepRecorder(Callback):
    def __init__(self):
        self.batch_indices = []
        self.learning_rates = []
        self.gradients = []

    def on_train_batch_start(self, trainer, module, batch, _):
        self.batch_indices.append(batch.index)
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_start(self, trainer, module):
        clip_gradients = module.configure_gradient_clipping

        def record_gradients(*arguments, **keywords):
            clip_gradients(*arguments, **keywords)
            gradients = [parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None]
            self.gradients.append(torch.cat(gradients))

        module.configure_gradient_clipping = record_gradients


def test_importing_flyvla_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import flyvla, sys; assert 'torch' not in sys.modules"], check=True)


def test_early_stopping_ends_every_stage_and_its_checkpoint_loads(recipe_and_stage):
    module, datamodule = create_pair(*recipe_and_stage)
    checkpoints = ModelCheckpoint("checkpoints", monitor="val/sr", mode="max", save_last=True)
    stopping = EarlyStopping("val/loss", min_delta=1e6, patience=1)
    trainer = Trainer(
        accelerator="cpu",
        max_steps=200,
        val_check_interval=2,
        callbacks=[stopping, checkpoints, LearningRateMonitor()],
        logger=CSVLogger("logs"),
        profiler="simple",
    )
    trainer.fit(module, datamodule)
    assert trainer.global_step == 4
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    head_losses = [metrics[f"val/{head_name}/loss"] for head_name in module.policy.heads]
    assert metrics["val/loss"] == pytest.approx(sum(head_losses), rel=1e-5)
    assert 0 <= metrics["val/sr"] <= 100
    module.save_policy("policy")
    assert open_pilot("policy").start("Fly to the red tower.")

    trainer.save_checkpoint("final.ckpt")
    loaded = PolicyModule.load_from_checkpoint("final.ckpt")
    assert loaded.hparams == module.hparams
    loaded.save_policy("loaded")
    torch.testing.assert_close(load_file("loaded/model.safetensors"), load_file("policy/model.safetensors"))
    assert load_policy("loaded").cameras == module.policy.cameras != []
    assert load_policy("loaded").trained_steps == module.policy.trained_steps

    (first,) = create_trainer().validate(module, datamodule, verbose=False)
    (second,) = create_trainer().validate(loaded, PolicyDataModule.from_recipe(*recipe_and_stage), verbose=False)
    assert second == pytest.approx(first)


def test_resuming_within_an_epoch_is_exact(recipe_and_stage):
    checkpoints = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 0}
    expected = fit_module(*recipe_and_stage, enable_checkpointing=True, callbacks=[checkpoints], **options)
    for step in (2, 3):
        resumed = fit_module(*recipe_and_stage, checkpoint=f"checkpoints/step={step}.ckpt", **options)
        assert resumed.policy.trained_steps == expected.policy.trained_steps
        torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_default_trainer_matches_flyvla_train(small_overrides):
    recipe = load_recipe("demo", small_overrides)
    fit_module(recipe).save_policy("policy")
    expected = load_file(train(recipe, "run") / "model.safetensors")
    torch.testing.assert_close(load_file("policy/model.safetensors"), expected, rtol=0, atol=0)


def test_epoch_is_one_pass_and_schedule_spans_all_epochs(small_overrides):
    recorder = StepRecorder()
    module = fit_module(load_recipe("demo", [*small_overrides, "data.episodes=2"]), max_epochs=3, callbacks=[recorder])
    steps_per_epoch = -(-len(module.stage.datasets.navigation) // 8)
    assert recorder.batch_indices == list(range(3 * steps_per_epoch))
    assert recorder.learning_rates[steps_per_epoch] > 10 * recorder.learning_rates[-1] > 0


def test_validation_interval_may_exceed_an_epoch(rl_overrides):
    stopping = EarlyStopping("val/loss", min_delta=1e6, patience=1)
    recipe = load_recipe("openflyv2-nano-rl", [*rl_overrides, "stages.rl={tasks: 2, updates: 1}"])
    module = fit_module(recipe, max_steps=200, val_check_interval=3, callbacks=[stopping])
    assert (module.stage.steps_per_epoch, module.global_step) == (2, 6)


def test_trainer_gradient_clipping_overrides_the_recipe(small_overrides):
    def get_gradient(**options):
        recorder = StepRecorder()
        fit_module(load_recipe("demo", small_overrides), max_steps=1, callbacks=[recorder], **options)
        return recorder.gradients[0]

    assert float(get_gradient().norm()) == pytest.approx(1, rel=1e-3)
    assert float(get_gradient(gradient_clip_val=0.25).norm()) == pytest.approx(0.25, rel=1e-3)
    assert float(get_gradient(gradient_clip_val=0).norm()) > 1.1
    assert float(get_gradient(gradient_clip_val=1e-3, gradient_clip_algorithm="value").max()) == pytest.approx(1e-3)


def test_trainer_accumulation_averages_whole_batches(small_overrides):
    recipe = load_recipe("demo", [*small_overrides, "stages.sft.optimiser.lr=1e-12"])
    separate = StepRecorder()
    accumulated = StepRecorder()
    fit_module(recipe, max_steps=2, gradient_clip_val=0, callbacks=[separate])
    fit_module(recipe, max_steps=1, gradient_clip_val=0, accumulate_grad_batches=2, callbacks=[accumulated])
    torch.testing.assert_close(accumulated.gradients[0], sum(separate.gradients) / 2, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("monitor", ["val/loss", "val/sr"])
def test_keep_best_restores_the_best_validated_weights(small_overrides, monitor):
    class Sabotage(Callback):
        def on_validation_end(self, trainer, module):
            if trainer.global_step == 2:
                self.weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
                for parameter in module.policy.heads.parameters():
                    parameter.data.fill_(3.0)

    sabotage = Sabotage()
    validation = f"stages.sft.held_out={{samples: 8, episodes: 2, keep_best: {monitor}}}"
    module = fit_module(load_recipe("demo", [*small_overrides, validation]), val_check_interval=2, callbacks=[sabotage])
    assert module.best_weights.step == 2
    torch.testing.assert_close(module.state_dict(), sabotage.weights, rtol=0, atol=0)


def test_validation_loss_does_not_depend_on_the_micro_batch_size(freefly_overrides, freefly_policy):
    def validate(micro_batch_size):
        stage = f"stages.sft={{micro_batch_size: {micro_batch_size}, held_out: {{samples: 7, episodes: 0}}}}"
        recipe = load_recipe("freefly-nano", [*freefly_overrides, f"start={freefly_policy}", stage])
        return create_trainer().validate(*create_pair(recipe, "sft"), verbose=False)[0]

    assert validate(3) == pytest.approx(validate(7), rel=1e-4)


def test_data_module_serves_batches_without_a_trainer(small_overrides):
    datamodule = PolicyDataModule.from_recipe(load_recipe("demo", small_overrides))
    datamodule.setup("fit")
    batch = next(iter(datamodule.train_dataloader()))
    assert [len(assignment.micro_batch) for assignment in batch.assignments] == [4, 4]


def test_logged_hyperparameters_have_no_absolute_path(small_overrides, tmp_path):
    module = fit_module(load_recipe("demo", small_overrides), max_steps=1, logger=CSVLogger("logs"))
    logged = (tmp_path / "logs/lightning_logs/version_0/hparams.yaml").read_text()
    assert "batch_size: 8" in logged
    assert module.hparams.recipe["data"]["cache"] not in logged


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "bf16-true"}, "precision is bf16-true"), ({"precision": "64-true"}, "expected 32-true")],
)
def test_unsupported_trainer_is_rejected(small_overrides, options, message):
    with pytest.raises(UserError, match=message):
        fit_module(load_recipe("demo", small_overrides), **options)


def test_misuse_names_its_cause(freefly_overrides):
    recipe = load_recipe("freefly-nano", freefly_overrides)
    with pytest.raises(UserError, match=r"stages\.grpo needs a trained policy\. Set `start`"):
        PolicyModule.from_recipe(recipe, stage="grpo")
    with pytest.raises(UserError, match=r"stage.*glanse"):
        PolicyDataModule.from_recipe(recipe, stage="glanse")
    module = PolicyModule.from_recipe(recipe, stage="sft")
    with pytest.raises(UserError, match="stage sft, and the data module is for glance"):
        create_trainer().fit(module, PolicyDataModule.from_recipe(recipe))
    with pytest.raises(UserError, match=r"Call Trainer\.fit before save_policy"):
        module.save_policy("policy")


def test_grpo_does_not_resume_against_another_reference(freefly_overrides, freefly_policy):
    recipe = load_recipe("freefly-nano", [*freefly_overrides, f"start={freefly_policy}"])
    fit_module(recipe, "grpo", max_steps=1, limit_val_batches=0).trainer.save_checkpoint("step.ckpt")
    loaded = PolicyModule.load_from_checkpoint("step.ckpt")
    with pytest.raises(UserError, match="other reference weights"):
        create_trainer(max_steps=2).fit(loaded, PolicyDataModule.from_recipe(recipe, "grpo"), ckpt_path="step.ckpt")
