"""TRL's ``SFTTrainer``, set up for one run. TRL computes the loss without storing the logits."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
import trl
from torch import Tensor

from moe_ref.config import BalanceConfig
from moe_ref.finetune.batches import on_device
from moe_ref.finetune.rows import IGNORED, Row
from moe_ref.finetune.run_folder import RECORD_KEY
from moe_ref.finetune.settings import Settings
from moe_ref.hf.callback import BalanceCallback


class _Config(trl.SFTConfig):  # type: ignore[misc]
    @property
    def n_gpu(self) -> int:
        """A process uses one GPU. With several in sight, ``Trainer`` would try DataParallel."""
        return int(min(super().n_gpu, 1))


class Trainer(trl.SFTTrainer):  # type: ignore[misc]
    """It trains on ``rows``, which are tokenised already."""

    def __init__(
        self, model: Any, tokenizer: Any, rows: Any, collator: Any, out: Path, settings: Settings
    ) -> None:
        on_gpu, steps = model.device.type == "cuda", settings.steps or 1
        args = _Config(
            str(out),
            learning_rate=settings.lr,
            max_steps=steps,
            per_device_train_batch_size=settings.batch or 1,
            gradient_accumulation_steps=settings.accumulate,
            optim="adamw_torch_fused",  # it makes no temporary copies
            bf16=model.dtype == torch.bfloat16,
            use_cpu=not on_gpu,
            router_aux_loss_coef=0.0,  # --aux-loss decides, and not the model's config
            dataset_kwargs={"skip_prepare_dataset": True},
            dataloader_pin_memory=on_gpu,
            ddp_find_unused_parameters=False,
            logging_steps=min(10, steps),
            logging_first_step=True,
            logging_nan_inf_filter=False,  # or a NaN would be logged as the last finite loss
            disable_tqdm=True,
            report_to="none",
            save_steps=settings.save_every,
            save_total_limit=2,
            seed=settings.seed,
        )
        balance = BalanceConfig(aux_loss=settings.aux_loss, bias_rate=settings.bias_rate)
        # TRL would report the model's family and the GPU to Hugging Face.
        with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
            super().__init__(
                model,
                args,
                data_collator=collator,
                train_dataset=rows,
                processing_class=tokenizer,
                callbacks=[BalanceCallback(balance)],
            )
        self.remove_callback(transformers.PrinterCallback)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """PEFT writes a card with each checkpoint, and a failed run should leave none in --out."""

    def summed_loss(self, rows: list[Row]) -> Tensor:
        batch = on_device(self.data_collator(rows), self.model.device)
        with self.accelerator.autocast():
            return -self.model(**batch, fused_lm_head=True).log_probs.sum()

    @torch.no_grad()
    def mean_loss(self, samples: list[Row]) -> float:
        """The mean over the trained tokens. ``evaluate()`` would average the batches' means."""
        self.model.eval()
        size = self.args.per_device_train_batch_size
        total = sum(self.summed_loss(samples[n : n + size]) for n in range(0, len(samples), size))
        return float(total) / sum(n != IGNORED for each in samples for n in each["labels"])


class SoundCheckpoints(transformers.TrainerCallback):
    """Store ``record`` in each checkpoint, and never save a run whose loss is not finite."""

    def __init__(self, record: dict[str, Any], measure_loss: Callable[[], float]) -> None:
        self.record, self.measure_loss = record, measure_loss
        self.loss = math.nan  # that of the latest checkpoint
        self._saving: int | None = None  # the step whose checkpoint is being written

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        state.save_steps = args.save_steps  # or a resumed run would ignore a new --save-every

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        state.stateful_callbacks[RECORD_KEY] = self.record
        if control.should_save:
            self.loss = self._finite(self.measure_loss(), state.global_step)
            state.log_history.append({"step": state.global_step, "eval_loss": self.loss})
            self._saving = state.global_step

    def on_save(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self._saving = None

    @contextmanager
    def explaining_failed_saves(self, out: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library reports a full disk with an error of its own.
            if self._saving is None:
                raise
            raise OSError(
                f"saving step {self._saving} in {out} failed ({error}); if the disk is full, make "
                "room and repeat the command. Add --resume if an earlier step was saved, and "
                "otherwise delete that folder's incomplete checkpoint"
            ) from error

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._finite(given["logs"].get("loss", 0), state.global_step)

    def _finite(self, loss: float, step: int) -> float:
        if not math.isfinite(loss):
            self._saving = None  # Trainer logs before it saves, so this is not a failed save.
            raise ValueError(
                f"the loss is not finite at step {step}, so that step was not saved; start again "
                "with a lower --lr"
            )
        return loss
