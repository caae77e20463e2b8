"""A user's script with stock Lightning strategies: STRATEGY OUTPUT_DIRECTORY [KEY=VALUE ...]."""

import json
import sys
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from probes import ReductionCounter

from flyvla import PolicyDataModule, PolicyModule, load_recipe

strategy_name, output_directory, *overrides = sys.argv[1:]
recipe = load_recipe("demo", overrides)
counter = ReductionCounter()
checkpoints = ModelCheckpoint(output_directory, "{step}", every_n_train_steps=1, save_top_k=-1)
for name, checkpoint in {"uninterrupted": None, "resumed": f"{output_directory}/step=1.ckpt"}.items():
    module = PolicyModule.from_recipe(recipe)
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy() if strategy_name == "fsdp" else strategy_name,
        callbacks=[] if checkpoint else [counter, checkpoints],
        enable_checkpointing=not checkpoint,
        logger=False,
    )
    datamodule = PolicyDataModule.from_recipe(recipe)
    trainer.fit(module, datamodule, ckpt_path=checkpoint)
    module.save_policy(Path(output_directory, name))
(metrics,) = trainer.validate(module, datamodule)
if trainer.is_global_zero:
    counts = {"backward_count": counter.backward_count, "reduction_count": counter.reduction_count}
    Path(output_directory, "result.json").write_text(json.dumps(metrics | counts))
