"""The usual stack: Hydra's multirun starts a Lightning Trainer for each trial, which logs to MLflow.

It gets every advantage that costs no code: one process for all trials, data in memory, fused AdamW and no
sanity check. Like runner, it shows progress, evaluates each epoch and saves the last weights.
"""

from dataclasses import dataclass
from functools import cache

import hydra
import lightning
import torch
from hydra.core.config_store import ConfigStore
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.scripts import parts

digits = cache(parts.digits)


@dataclass
class Settings:
    model: str
    device: str
    batch: int
    epochs: int
    seed: int


class Classifier(lightning.LightningModule):
    def __init__(self, model: str, seed: int, steps: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = parts.build(model, seed)

    def training_step(self, batch: parts.Split) -> torch.Tensor:
        loss = cross_entropy(self.model(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: parts.Split) -> None:
        outputs, labels = self.model(batch[0]), batch[1]
        accuracy = (outputs.argmax(1) == labels).float().mean()
        self.log_dict({"val_loss": cross_entropy(outputs, labels), "val_accuracy": accuracy})

    def configure_optimizers(self) -> dict[str, object]:
        optimizer, schedule = parts.optimizer_and_schedule(self, self.hparams.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


ConfigStore.instance().store("settings", Settings)


@hydra.main(config_name="settings", version_base="1.3")
def main(settings: Settings) -> None:
    train, val = (TensorDataset(*split) for split in digits())
    loaders = DataLoader(train, settings.batch, shuffle=True), DataLoader(val, settings.batch)
    trainer = lightning.Trainer(
        accelerator=settings.device,
        devices=1,
        max_epochs=settings.epochs,
        logger=MLFlowLogger(tracking_uri="sqlite:///mlflow.db"),
        callbacks=[ModelCheckpoint(save_weights_only=True)],
        num_sanity_val_steps=0,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(settings.model, settings.seed, settings.epochs * len(loaders[0])), *loaders)
    print(f"accuracy {trainer.callback_metrics['val_accuracy'].item()}")


if __name__ == "__main__":
    main()
