"""The verbs of the litrig command: for each, a function that adds its options and one that runs it.

A verb imports what it needs when it runs, so that --help and status answer without torch.
"""

import argparse
import functools
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from litrig import workflows
from litrig.core import __version__, stop
from litrig.core.errors import UserError, require
from litrig.core.messages import show
from litrig.core.run.classes import model_named
from litrig.workflows.command.process import Parser, exit_status_of
from litrig.workflows.restarting.option import split_restarts

Verbs: TypeAlias = "argparse._SubParsersAction[Parser]"

#: LightningCLI parses the options of these.
LIGHTNING_VERBS = {
    "fit": "start a run, or go on with it",
    "validate": "measure a run on the whole validation split",
    "test": "measure a run on the whole test split",
    "predict": "write a run's predictions as Parquet",
}


def main(args: Sequence[str] | None = None) -> int:
    """Returns 0 when finished, 2 for a mistake of the user's, 128 + signal when stopped and resumable, and else 1."""
    return exit_status_of(lambda: run(list(sys.argv[1:] if args is None else args)))


def run(args: list[str]) -> int:
    if args and args[0] in LIGHTNING_VERBS:
        # Or DDP advises turning off the setting that makes its resume exact.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        return run_fit(args[1:]) if args[0] == "fit" else run_lightning_verb(args[0], args[1:])
    parser = build_parser()
    if args[:1] == ["check"] and "--" in args:
        # Split here, or the parser would take the command's --run_dir for its own.
        own = args.index("--")
        options = parser.parse_options(args[:own])
        options["command"] = args[own + 1 :]
    else:
        options = parser.parse_options(args)
    verb = options.pop("verb", None)
    if "version" in options:
        require(not verb, "Give --version alone.")
        show(f"litrig {__version__}")
        return 0
    if not verb:
        parser.print_help()
        return 0
    if options.get("plot") is True:
        options["plot"] = Path(options.get("out", verb)).with_suffix(".png")
    run_verb = options.pop("run_verb")
    with model_named(options.pop("model", None)):
        return run_verb(**options) or 0


def build_parser() -> Parser:
    parser = Parser(prog="litrig", description="Train models in runs that can be killed at any moment.")
    parser.add_argument("--version", action="store_true", help="print the version")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB")
    add_presets(verbs)
    add_prepare(verbs)
    for name, summary in LIGHTNING_VERBS.items():
        add_verb(verbs, name, summary)
    model_verbs = (add_generate, add_complete, add_extract, add_forecast, add_backtest, add_export)
    for add in (add_check, *model_verbs, add_status, add_report):
        add(verbs)
    return parser


def add_verb(verbs: Verbs, name: str, summary: str) -> Parser:
    return verbs.add_parser(name, help=summary, description=summary)


def add_trained_model(verb: Parser) -> None:
    verb.add_argument("run", metavar="RUN", help="a run folder, a checkpoint file, an export, or a backup's URL")
    verb.add_argument("--model", metavar="MODULE.CLASS", help="your own model's class, if RUN is no local run folder")


def add_moved_base(verb: Parser) -> None:
    verb.add_argument("--pretrained", metavar="MODEL", help="for a fine-tuned model whose base has moved: where it is")


def add_bar_options(verb: Parser) -> None:
    verb.add_argument("--ticker", help="for a file with no ticker column; by default from the file's name")
    verb.add_argument("--timezone", help="of times that name none, such as America/New_York (default UTC)")
    verb.add_argument("--date_order", choices=("dmy", "mdy"), help="for dates such as 01/02/2024")
    verb.add_argument("--decimal", metavar="MARK", help="the decimal mark: . or ,")
    verb.add_argument("--price_scale", type=float, help="multiply prices by this")
    verb.add_argument("--columns", help="which is which, by name or number: timestamp=DATA,close=5")
    verb.add_argument("--encoding", help="of text files (default utf-8)")
    verb.add_argument("--extra_columns", metavar="A,B", help="numeric columns of your own, as further features")
    verb.add_argument(
        "--adjusted", type=true_or_false, help="true: the prices are adjusted for splits; false: leave Adj Close unused"
    )
    verb.add_argument("--market_rules", type=int, choices=(1, 2), help="the version of the rules (default 2)")


def true_or_false(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def run_fit(args: list[str]) -> int:
    stop.begin_command()
    restarts, args = split_restarts(args)
    if not restarts:
        return run_lightning_verb("fit", args)

    from litrig.workflows.restarting.fit import fit_with_restarts

    return fit_with_restarts(functools.partial(run_lightning_verb, "fit"), args, restarts)


def run_lightning_verb(verb: str, args: list[str]) -> int:
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    from litrig.workflows.command.lightning_verbs import run_verb

    try:
        result = run_verb(verb, args)
    except MisconfigurationException as error:
        raise UserError(str(error)) from error
    if isinstance(result, dict):
        show(result)
    return 0


def add_presets(verbs: Verbs) -> None:
    presets = add_verb(verbs, "presets", "list the presets, or print one to edit")
    presets.add_argument("name", nargs="?")
    presets.set_defaults(run_verb=run_presets)


def run_presets(**options: Any) -> None:
    show(workflows.presets(**options))


def add_prepare(verbs: Verbs) -> None:
    prepare = add_verb(verbs, "prepare", "turn your files into training data")
    prepare.set_defaults(run_verb=run_prepare)
    kinds = prepare.add_subparsers(dest="kind", required=True)

    text = add_verb(kinds, "text", "tokenize .txt, .md, .jsonl(.gz) and Parquet files")
    text.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs, or URLs such as hf://...")
    text.add_argument("--tokenizer", help="char, bpe (the default), a tokenizer file or a Hub name")
    text.add_argument("--vocab_size", type=int, help="the most tokens that bpe may have (default 4096)")
    text.add_argument("--max_documents", type=int, help="stop after this many files, JSON lines or Parquet rows")
    text.add_argument("--encoding", help="of text and JSON Lines files (default utf-8)")
    text.add_argument("--text_field", help="the JSON field or Parquet column with the text (default text)")
    text.add_argument("--text_rules", type=int, choices=(1, 2), help="the version of the rules (default 2)")

    chats = add_verb(kinds, "chats", "tokenize chats or text as examples for a pretrained model")
    chats.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs")
    chats.add_argument("--tokenizer", required=True, metavar="MODEL", help="the model's Hub name or folder")
    chats.add_argument("--revision", help="its branch, tag or commit on the Hub")
    chats.add_argument("--encoding", help="of text, JSON and CSV files (default utf-8)")

    market = add_verb(kinds, "market", "turn CSV, TSV, Parquet, .gz and .zip files of price bars into monthly shards")
    market.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs")
    add_bar_options(market)

    graphs = add_verb(
        kinds,
        "graphs",
        "make chain graphs of Python source, sentences with their own triples, text with --triples, or .pt files",
    )
    graphs.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs")
    graphs.add_argument("--triples", metavar="FILE", help="for text: a CSV or JSONL file of head, relation and tail")
    graphs.add_argument("--tokenizer", help="bpe (the default; CodeBERT's for .pt files), a file or a Hub name")
    graphs.add_argument("--vocab_size", type=int, help="the most tokens that bpe may have (default 8192)")
    graphs.add_argument("--relations", metavar="A,B", help="the relations that there may be; any other is an error")
    graphs.add_argument("--encoding", help="of text and triples (default utf-8)")
    graphs.add_argument("--text_field", help="the JSON field with the text (default text)")
    graphs.add_argument("--graph_rules", type=int, choices=(1, 2), help="the version of the rules (default 2)")

    midi = add_verb(kinds, "midi", "tokenize MIDI files, or the JSB Chorales' JSON")
    midi.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs")
    midi.add_argument("--tokenization", choices=("tsd", "remi"), help="remi tells bars and metre (default tsd)")
    midi.add_argument("--midi_rules", type=int, choices=(1, 2), help="the version of the rules (default 2)")

    for kind in (text, chats):
        kind.add_argument("--markers", action="store_true", help="read a control token's name as that token")
    for kind in (text, chats, market, graphs, midi):
        kind.add_argument("--out", required=True, metavar="DIR", help="the folder to make")
    for kind in (text, chats, graphs, midi):
        kind.add_argument("--val_fraction", type=float, help="share held out for validation (default 0.1)")
        kind.add_argument("--test_fraction", type=float, help="share held out for testing (default 0)")


def run_prepare(**options: Any) -> None:
    # As an exception, so that the half-written folder is removed.
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    workflows.prepare(**options)


def add_check(verbs: Verbs) -> None:
    check = add_verb(verbs, "check", "stop, kill and resume a training command in a scratch folder, and compare")
    check.usage = "litrig check [--steps STEPS] [--fits FITS] [--timeout SECONDS] -- COMMAND..."
    check.epilog = "Exits with 0 if it resumes exactly, and with 1 if not. Example: litrig check -- python train.py"
    check.add_argument("misplaced", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as python train.py")
    check.add_argument("--steps", type=int, help="optimizer steps to compare (default 30)")
    check.add_argument("--fits", type=int, help="calls of fit that the script may make (default 1)")
    check.add_argument("--timeout", type=float, metavar="SECONDS", help="longest wait for a batch (default 600)")
    check.set_defaults(run_verb=run_check)


def run_check(misplaced: Sequence[str] = (), command: Sequence[str] = (), **options: Any) -> int:
    require(not misplaced, "Put -- before the command, as in: litrig check --steps 30 -- python train.py")
    # As an exception, so that the command is ended and the scratch folder removed.
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    verdict = workflows.check(command, **options)
    show(verdict)
    return 0 if verdict else 1


def add_generate(verbs: Verbs) -> None:
    generate = add_verb(verbs, "generate", "continue a prompt, answer a chat, or write music, with a trained model")
    add_trained_model(generate)
    generate.add_argument("--prompt", help="the text to continue")
    generate.add_argument("--chat", metavar="TEXT", help="instead, for a fine-tuned model: what the user says")
    generate.add_argument("--system", metavar="TEXT", help="the system message before that")
    generate.add_argument("--markers", action="store_true", help="read a control token's name as that token")
    add_moved_base(generate)
    generate.add_argument("--max_new_tokens", type=int, help="default 500, and 1024 for music")
    generate.add_argument("--temperature", type=float, help="0 takes the likeliest token (default 1)")
    generate.add_argument("--top_k", type=int, help="draw among this many likeliest tokens")
    generate.add_argument("--top_p", type=float, help="draw among the likeliest tokens that add up to this")
    generate.add_argument("--seed", type=int, help="the same seed gives the same text or music")
    generate.add_argument("--tokenizer", help="for a model whose token files came with none")
    generate.add_argument("--out", metavar="FILE", help="also write the text to this new file; for music, .mid or .wav")
    generate.add_argument("--primer", metavar="FILE.mid", help="the music to continue")
    generate.add_argument("--harmonize", metavar="FILE.mid", help="for a chorale model: a melody to set in four voices")
    generate.add_argument("--seconds", type=float, help="how long the new music plays")
    generate.add_argument("--bars", type=int, help="instead, its length in bars")
    generate.add_argument("--samples", type=int, metavar="N", help="write N takes of the music, as one batch")
    generate.add_argument("--soundfont", metavar="FILE.sf2", help="the instruments of a .wav (default TimGM6mb)")
    generate.add_argument(
        "--plot", nargs="?", const=True, metavar="FILE.png", help="draw the music, by default beside it"
    )
    for name in ("cycles", "latent_steps", "supervision_steps"):
        generate.add_argument(f"--{name}", type=int, help="TRNTR's depth; by default the one it was trained at")
    generate.set_defaults(run_verb=run_generate)


def run_generate(**options: Any) -> None:
    pieces = []

    def show_piece(piece: str) -> None:
        pieces.append(piece)
        show(piece, end="")

    result = workflows.generate(**options, on_text=show_piece)
    show("" if pieces else result)


def add_complete(verbs: Verbs) -> None:
    complete = add_verb(verbs, "complete", "list the likeliest tails of a head and a relation with a trained GraphMERT")
    add_trained_model(complete)
    complete.add_argument("--text", help="a text with the head in it")
    complete.add_argument("--head", help="whole words of the text")
    complete.add_argument("--relation", help="one that the model was trained on, such as calls")
    complete.add_argument("--queries", metavar="FILE", help="instead: a CSV or JSONL file of text, head and relation")
    complete.add_argument("--top_k", type=int, help="tails for each query (default 10)")
    complete.add_argument("--out", metavar="FILE.csv", help="write to this new file, not to the screen")
    complete.add_argument("--encoding", help="of the queries (default utf-8)")
    complete.set_defaults(run_verb=run_complete)


def run_complete(**options: Any) -> None:
    from litrig.workflows.inference.completion import as_csv, as_lines

    rows = workflows.complete(**options)
    if "out" not in options:
        show(as_csv(rows) if "queries" in options else as_lines(rows), end="")


def add_extract(verbs: Verbs) -> None:
    extract = add_verb(verbs, "extract", "find the triples that text or Python source states, with a trained GraphMERT")
    add_trained_model(extract)
    extract.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs")
    extract.add_argument(
        "--out",
        metavar="FILE",
        help="write to this new file, not to the screen: rows as .jsonl or .csv, the merged graph as .ttl or .graphml",
    )
    extract.add_argument("--threshold", type=float, help="the least probability, 0 to 1 (default from validation)")
    extract.add_argument("--relations", metavar="A,B", help="keep only these relations")
    extract.add_argument("--as_written", action="store_true", help="keep names as the text has them")
    extract.add_argument(
        "--text_field", help="the JSON field or Parquet column with the text (default text, else sent or sentence)"
    )
    extract.add_argument("--encoding", help="of text and JSON Lines files (default utf-8)")
    extract.add_argument("--plot", nargs="?", const=True, metavar="FILE.png", help="draw it; by default beside --out")
    extract.set_defaults(run_verb=run_extract)


def run_extract(**options: Any) -> None:
    from litrig.workflows.extraction.rows import as_json

    # As an exception, so that the half-written file is removed.
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    if options.get("out"):
        workflows.extract(**options)
    else:
        workflows.extract(**options, on_row=lambda row: show(as_json(row)) or sys.exit(0))


def add_forecast(verbs: Verbs) -> None:
    forecast = add_verb(verbs, "forecast", "forecast returns from each ticker's latest bars with a trained Conformer")
    add_trained_model(forecast)
    forecast.add_argument("bars", nargs="+", metavar="BARS", help="files of bars, as prepare market takes them")
    forecast.add_argument("--out", metavar="FILE.csv", help="write to this new file, not to the screen")
    forecast.add_argument("--plot", nargs="?", const=True, metavar="FILE.png", help="draw it; by default beside --out")
    add_bar_options(forecast)
    forecast.set_defaults(run_verb=run_forecast)


def run_forecast(**options: Any) -> None:
    from litrig.workflows.inference.forecasting import as_csv

    rows = workflows.forecast(**options)
    if "out" not in options:
        show(as_csv(rows), end="")


def add_backtest(verbs: Verbs) -> None:
    backtest = add_verb(verbs, "backtest", "trade a Conformer's test split from its forecasts, after costs")
    backtest.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or several with successive test splits")
    backtest.add_argument("--cost_bps", type=float, help="paid on every change of position (default 5)")
    backtest.add_argument("--horizon", type=int, help="the forecast to trade, and the bars to hold (default shortest)")
    backtest.add_argument("--delay", type=int, help="fill this many bars after the next open (default 0)")
    backtest.add_argument("--long_only", action="store_true", help="never sell short")
    backtest.add_argument("--top_k", type=int, help="buy the k highest forecasts, and sell the k lowest")
    backtest.add_argument("--threshold_bps", type=float, help="trade forecasts beyond this (default from validation)")
    for name in ("path", "val_start", "test_start", "end"):
        backtest.add_argument(f"--data.{name}", metavar=name.upper(), help="as for test; by default the run's own")
    backtest.set_defaults(run_verb=run_backtest)


def run_backtest(**options: Any) -> None:
    data = {name.removeprefix("data."): options.pop(name) for name in list(options) if name.startswith("data.")}
    show(workflows.backtest(**options, data=data))


def add_export(verbs: Verbs) -> None:
    export = add_verb(
        verbs, "export", "write a trained model as safetensors, with its config, tokenizer and a model card"
    )
    add_trained_model(export)
    export.add_argument("--out", required=True, metavar="DIR", help="the folder to make")
    export.add_argument("--bf16", action="store_true", help="round the weights to bf16, which halves them")
    export.add_argument("--adapter", action="store_true", help="write a LoRA adapter alone, not merged into its base")
    add_moved_base(export)
    export.add_argument("--push", metavar="OWNER/REPO", help="also upload it to this repository of the Hub")
    export.add_argument("--public", action="store_true", help="make that repository public, if it is new")
    export.set_defaults(run_verb=run_export)


def run_export(**options: Any) -> None:
    workflows.export(**options)


def add_status(verbs: Verbs) -> None:
    status = add_verb(verbs, "status", "say how runs are doing; exits with 1 if any is dead, stuck or failed")
    status.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, a folder of them, or a backup's URL")
    status.add_argument("--json", action="store_true", default=False, help="print a JSON object, or a list of them")
    status.set_defaults(run_verb=run_status)


def run_status(**options: Any) -> int:
    from litrig.workflows.reporting.run_status import describe
    from litrig.workflows.reporting.run_table import find_runs, statuses, table, worst_status

    runs = find_runs(options["runs"])
    if len(runs) == 1 and runs == options["runs"]:
        status = workflows.status(runs[0])
        show(json.dumps(status, indent=1) if options["json"] else describe(status))
        return worst_status([status])
    found = statuses(runs)
    show(json.dumps(found, indent=1) if options["json"] else table(found))
    return worst_status(found)


def add_report(verbs: Verbs) -> None:
    report = add_verb(verbs, "report", "draw runs on one self-contained HTML page")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="FILE.html", help="default report.html")
    report.set_defaults(run_verb=run_report)


def run_report(**options: Any) -> None:
    print(f"Wrote {workflows.report(**options)}.", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
