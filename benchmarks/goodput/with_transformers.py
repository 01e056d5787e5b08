"""The job under transformers.Trainer, with its save on SIGTERM turned on."""

from pathlib import Path

import transformers
from transformers.trainer_utils import get_last_checkpoint

from benchmarks.goodput import job


class NoteSteps(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        job.note_step(state.global_step)


if __name__ == "__main__":
    transformers.set_seed(0)
    Path("run").mkdir(exist_ok=True)
    settings = transformers.TrainingArguments(
        "run",
        max_steps=job.STEPS,
        per_device_train_batch_size=job.BATCH_SIZE,
        save_steps=job.SAVE_EVERY,
        enable_jit_checkpoint=True,
        report_to="none",
        use_cpu=True,
    )
    trainer = transformers.Trainer(job.Net(), settings, train_dataset=job.dataset(), callbacks=[NoteSteps()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint("run"))
