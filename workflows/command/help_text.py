"""What --help says of fit, validate, test and predict, beyond LightningCLI's list of options."""

TITLES = {
    "model": "The model",
    "data": "The data",
    "trainer": "Lightning's Trainer",
    "optimizer": "An optimizer for a model of your own; litrig's take --model.optimizer",
    "lr_scheduler": "A scheduler for a model of your own; litrig's take --model.schedule",
}
_FIT = """
In short:
  litrig fit --config PRESET_OR_YAML --run_dir RUN --data.path PATH [OPTION...]

  litrig presets                              lists the presets
  litrig fit --config PRESET --model.help     the model's options, such as --model.lr
  litrig fit --config PRESET --data.help      the data's, such as --data.batch_size
  litrig fit --config PRESET --print_config   every value in force

The same command goes on with a run that was stopped. Later options win, so put --config first.
The Trainer's options are described in Lightning's words, and these differ here:
  --trainer.val_check_interval, --trainer.log_every_n_steps (10)   count optimizer steps
  --trainer.precision   is bf16-mixed or 16-mixed on a GPU unless you give it
  --ckpt_path           goes back to that checkpoint of the run"""
_OTHERS = """
In short:
  litrig {verb} RUN [--data.path PATH] [--ckpt_path last|FILE] [OPTION...]

RUN, or --run_dir RUN, is a run folder, a checkpoint file, an export or a backup's URL. It knows its
own model and data. A run folder means its best checkpoint, else its last."""


def summary(verb: str) -> str:
    """Returns the text that ends the help, where a terminal still shows it."""
    return _FIT if verb == "fit" else _OTHERS.format(verb=verb)
