"""The litrig command. Each verb imports what it needs, so that --help and status answer without torch."""

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from litrig import workflows
from litrig.core import __version__, stop
from litrig.core.errors import RunError, UserError, first_line, require
from litrig.core.messages import show
from litrig.core.options import spelled_as
from litrig.core.secrets import redact

LIGHTNING_VERBS = {
    "fit": "start a run, or go on with it",
    "validate": "measure a run on the whole validation split",
    "test": "measure a run on the whole test split",
    "predict": "write a run's predictions as Parquet",
}
TRAINED = "a run folder, a checkpoint file, an export, or hf://OWNER/REPO[/RUN]"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See: {self.prog} --help")


def build_parser() -> Parser:
    parser = Parser(prog="litrig", description="Train models in runs that can be killed at any moment.")
    parser.add_argument("--version", action="store_true", default=argparse.SUPPRESS, help="print the version")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB")

    def verb(name: str, summary: str, parent: Any = verbs) -> Parser:
        # Options that are not given are left out, so that the defaults stand in one place: the functions.
        return parent.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)

    verb("presets", "list the presets, or print one to edit").add_argument("name", nargs="?")

    kinds = verb("prepare", "turn your files into training data").add_subparsers(dest="kind", required=True)
    text = verb("text", "tokenize .txt, .md, .jsonl(.gz) and Parquet files", kinds)
    text.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs, or URLs such as hf://...")
    text.add_argument("--tokenizer", help="char, bpe (the default), a tokenizer file or a Hub name")
    text.add_argument("--vocab_size", type=int, help="the most tokens that bpe may have (default 4096)")
    text.add_argument("--max_documents", type=int, help="stop after this many files, JSON lines or Parquet rows")
    text.add_argument("--encoding", help="of text and JSON Lines files (default utf-8)")
    text.add_argument("--text_field", help="the JSON field or Parquet column with the text (default text)")

    market = verb("market", "turn CSV, TSV, Parquet, .gz and .zip files of price bars into monthly shards", kinds)
    market.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs")

    graphs = verb("graphs", "make chain graphs of Python source, of text with triples, or of .pt files", kinds)
    graphs.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs")
    graphs.add_argument("--triples", metavar="FILE", help="for text: a CSV or JSONL file of head, relation and tail")
    graphs.add_argument("--tokenizer", help="bpe (the default; CodeBERT's for .pt files), a file or a Hub name")
    graphs.add_argument("--vocab_size", type=int, help="the most tokens that bpe may have (default 8192)")
    graphs.add_argument("--relations", metavar="A,B", help="the relations that there may be; any other is an error")
    graphs.add_argument("--encoding", help="of text and triples (default utf-8)")

    midi = verb("midi", "tokenize MIDI files, or the JSB Chorales' JSON", kinds)
    midi.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs")

    for kind in (text, market, graphs, midi):
        kind.add_argument("--out", required=True, metavar="DIR", help="the folder to make")
    for kind in (text, graphs, midi):
        kind.add_argument("--val_fraction", type=float, help="share held out for validation (default 0.1)")
        kind.add_argument("--test_fraction", type=float, help="share held out for testing (default 0)")

    for name, summary in LIGHTNING_VERBS.items():
        verb(name, summary)

    generate = verb("generate", "continue a prompt, or write music, with a trained model")
    generate.add_argument("run", metavar="RUN", help=TRAINED)
    generate.add_argument("--prompt", help="the text to continue")
    generate.add_argument("--max_new_tokens", type=int, help="default 500, and 1024 for music")
    generate.add_argument("--temperature", type=float, help="0 takes the likeliest token (default 1)")
    generate.add_argument("--top_k", type=int, help="draw among this many likeliest tokens")
    generate.add_argument("--top_p", type=float, help="draw among the likeliest tokens that add up to this")
    generate.add_argument("--seed", type=int, help="the same seed gives the same text")
    generate.add_argument("--tokenizer", help="for a model whose token files came with none")
    generate.add_argument("--out", metavar="FILE", help="also write the text to this new file; for music, FILE.mid")
    generate.add_argument("--primer", metavar="FILE.mid", help="the music to continue")
    generate.add_argument(
        "--plot", nargs="?", const=True, metavar="FILE.png", help="draw the music, by default beside it"
    )
    for name in ("cycles", "latent_steps", "supervision_steps"):
        generate.add_argument(f"--{name}", type=int, help="TRNTR's depth; by default the one it was trained at")

    complete = verb("complete", "list the likeliest tails of a head and a relation with a trained GraphMERT")
    complete.add_argument("run", metavar="RUN", help=TRAINED)
    complete.add_argument("--text", help="a text with the head in it")
    complete.add_argument("--head", help="whole words of the text")
    complete.add_argument("--relation", help="one that the model was trained on, such as calls")
    complete.add_argument("--queries", metavar="FILE", help="instead: a CSV or JSONL file of text, head and relation")
    complete.add_argument("--top_k", type=int, help="tails for each query (default 10)")
    complete.add_argument("--out", metavar="FILE.csv", help="write to this new file, not to the screen")
    complete.add_argument("--encoding", help="of the queries (default utf-8)")

    forecast = verb("forecast", "forecast returns from each ticker's latest bars with a trained Conformer")
    forecast.add_argument("run", metavar="RUN", help=TRAINED)
    forecast.add_argument("bars", nargs="+", metavar="BARS", help="files of bars, as prepare market takes them")
    forecast.add_argument("--out", metavar="FILE.csv", help="write to this new file, not to the screen")
    forecast.add_argument("--plot", nargs="?", const=True, metavar="FILE.png", help="draw it; by default beside --out")

    for reader in (market, forecast):
        reader.add_argument("--ticker", help="for a file with no ticker column; by default from the file's name")
        reader.add_argument("--timezone", help="of times that name none, such as America/New_York (default UTC)")
        reader.add_argument("--date_order", choices=("dmy", "mdy"), help="for dates such as 01/02/2024")
        reader.add_argument("--decimal", metavar="MARK", help="the decimal mark: . or ,")
        reader.add_argument("--price_scale", type=float, help="multiply prices by this")
        reader.add_argument("--columns", help="which is which, by name or number: timestamp=DATA,close=5")
        reader.add_argument("--encoding", help="of text files (default utf-8)")

    export = verb("export", "write a trained model as safetensors, with its config, tokenizer and a model card")
    export.add_argument("run", metavar="RUN", help=TRAINED)
    export.add_argument("--out", required=True, metavar="DIR", help="the folder to make")
    export.add_argument("--bf16", action="store_true", help="round the weights to bf16, which halves them")
    export.add_argument("--push", metavar="OWNER/REPO", help="also upload it to this repository of the Hub")
    export.add_argument("--public", action="store_true", help="make that repository public, if it is new")

    status = verb("status", "say how a run is doing; exits with 1 if it is dead, stuck or failed")
    status.add_argument("run", metavar="RUN", help="a run folder, or hf://OWNER/REPO/RUN")
    status.add_argument("--json", action="store_true", default=False, help="print a JSON object")

    report = verb("report", "draw runs on one self-contained HTML page")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="FILE.html", help="default report.html")
    return parser


def run_lightning_verb(verb: str, args: list[str]) -> None:
    if verb == "fit":
        stop.begin_command()
    # Or DDP advises turning off the setting that makes its resume exact.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    sys.path.append(str(Path.cwd()))  # for --model and --data classes in the user's own files

    from lightning.fabric.utilities.exceptions import MisconfigurationException

    from litrig.workflows.command.lightning_verbs import run_verb

    try:
        result = run_verb(verb, args)
    except MisconfigurationException as error:
        raise UserError(str(error)) from error
    if isinstance(result, dict):
        show(result)


def run_first(args: list[str]) -> list[str]:
    """Those who have just typed ``fit --run_dir RUN`` name the run that way to the other verbs too."""
    peek = Parser(prog=f"litrig {''.join(args[:1])}", add_help=False, allow_abbrev=False)
    peek.add_argument("--run_dir")
    named, rest = peek.parse_known_args(args)
    return [*rest[:1], named.run_dir, *rest[1:]] if named.run_dir else args


def run(args: list[str]) -> int:
    if args and args[0] in LIGHTNING_VERBS:
        run_lightning_verb(args[0], args[1:])
        return 0
    parser = build_parser()
    known, unknown = parser.parse_known_args(run_first(args))
    options = vars(known)
    require(not (known.verb and "version" in options), "Give --version alone.")
    if unknown:
        command = " ".join(filter(None, ("litrig", known.verb, options.get("kind"))))
        raise UserError(f"unrecognized arguments: {' '.join(unknown)}. See: {command} --help")
    if options.get("plot") is True:
        options["plot"] = Path(options.get("out", options["verb"])).with_suffix(".png")
    match options.pop("verb"):
        case "presets":
            show(workflows.presets(**options))
        case "prepare":
            # As an exception, so that the half-written folder is removed.
            signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
            workflows.prepare(**options)
        case "generate":
            show(workflows.generate(**options))
        case "complete":
            from litrig.workflows.inference import completion

            rows = workflows.complete(**options)
            if "out" not in options:
                show((completion.as_csv if "queries" in options else completion.as_lines)(rows), end="")
        case "forecast":
            from litrig.workflows.inference.forecasting import as_csv

            rows = workflows.forecast(**options)
            if "out" not in options:
                show(as_csv(rows), end="")
        case "export":
            workflows.export(**options)
        case "status":
            from litrig.workflows.reporting.run_status import describe

            found = workflows.status(options["run"])
            show(json.dumps(found, indent=1) if options["json"] else describe(found))
            return 0 if found["healthy"] else 1
        case "report":
            print(f"Wrote {workflows.report(**options)}.", file=sys.stderr)
        case None if "version" in options:
            show(f"litrig {__version__}")
        case _:
            parser.print_help()
    return 0


@spelled_as("flags")
def main(args: Sequence[str] | None = None) -> int:
    """Exit status: 0 finished, 2 a mistake of the user's, 128 + signal stopped and resumable, 1 anything else."""
    try:
        return run(list(sys.argv[1:] if args is None else args))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UserError, RunError) as error:
        return fail(str(error), 2 if isinstance(error, UserError) else 1)
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        return fail(f"{first_line(error)}. Give another path, or mend this one.", 2)


def fail(message: str, status: int) -> int:
    if os.environ.get("LOCAL_RANK", "0") != "0" and stop.LAUNCHER_VARIABLE in os.environ:
        # Rank 0 usually has the same error to report, and Lightning would kill it as soon as this rank failed.
        # If it has, this process ends with it, during the wait.
        time.sleep(10)
    print(f"litrig: {redact(message)}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
