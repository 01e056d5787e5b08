"""The prepare verb, and the preparing of raw files that ``--data.path`` names."""

import glob
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import UserError, require
from ...core.files import content_digest, digest, remove_partials
from ...core.language.chat import ChatTemplate
from ...core.messages import say
from ...core.options import given_in_section
from ...core.parallel.locks import one_at_a_time
from ...core.raw_data import Meta, Options, RawFormat
from ...core.run.checkpoint import Checkpoint, model_info
from ...core.run.folder import StrPath, shown
from ...core.secrets import redact
from ...core.tokenizer import Tokenizer
from ...datamodules.prepare import formats
from ...datamodules.prepare.demo import DEMOS, demos_written_out, write_demo
from ...datamodules.prepare.file_format import prepared_contents
from ...datamodules.prepare.sources import is_url, url_identity


def prepare(kind: str | RawFormat, inputs: StrPath | Sequence[StrPath], out: StrPath, **options: Any) -> Meta:
    """Turns raw files into a folder for ``--data.path``, and returns its meta.json.

    Args:
        kind: text, chats, market, graphs or midi; or a raw format of your own.
        inputs: Files, folders, globs or URLs.
        out: The folder to make. It appears whole or not at all.
        **options: Those of ``litrig.datamodules.prepare.prepare_KIND``.
    """
    raw_format = kind if isinstance(kind, RawFormat) else formats.BY_NAME.get(kind)
    if raw_format is None:
        raise UserError(f"litrig cannot prepare {kind!r}; it prepares {', '.join(formats.BY_NAME)}.")
    with demos_written_out(raw_format.name, inputs) as files:
        meta = raw_format.prepare(files, out, **options)
    say(f"Wrote {shown(Path(out))}: {raw_format.describe(meta)}.")
    return meta


def _is_local(path: str) -> bool:
    return not is_url(path) and path not in DEMOS


def portable_path(path: StrPath) -> str:
    """Returns a ``--data.path`` that means the same from any working folder."""
    path = os.fspath(path)
    return os.path.abspath(Path(path).expanduser()) if _is_local(path) else path  # noqa: PTH100 (links stay links)


def is_missing(path: str) -> bool:
    """Returns whether the path names a local file or folder that is not there."""
    return _is_local(path) and not glob.has_magic(path) and not Path(path).exists()


def is_prepared(raw_format: RawFormat, path: str) -> bool:
    """Returns whether a DataModule reads the path as it is. A folder that was prepared for another is an error."""
    if path in DEMOS or (glob.has_magic(path) and not Path(path).exists()):
        return False
    holds = prepared_contents(path)
    require(
        holds in (None, raw_format.holds),
        f"--data.path {shown(Path(path))} holds prepared {holds}, and this model reads {raw_format.holds}.",
    )
    return raw_format.is_prepared(path)


def prepare_once(raw_format: RawFormat, path: str, options: Options, store: Path) -> Path:
    """Prepares raw files into a folder under ``store``, unless it is there already, and returns that folder.

    The folder is named after the files' content and the options. So it is reused only while those are the same, and
    changed files never overwrite what a run was trained on.
    """
    with given_in_section("data", raw_format.options) as other_flags:
        options = raw_format.settle_options(options)
        files = raw_format.list_files(path, options) if _is_local(path) else [path]
        settings = {name: _option_content(raw_format, name, value) for name, value in options.items()}
        store.mkdir(parents=True, exist_ok=True)
        with one_at_a_time(store / ".lock"):
            remove_partials(store)
            if path in DEMOS:
                files = write_demo(raw_format.name, path, store)
            reads_folders = raw_format.reads_folders(options) and _is_local(path) and len(files) > 1
            if reads_folders:
                root = os.path.commonpath(files)
                settings["layout"] = [Path(name).relative_to(root).as_posix() for name in files]
            folder = store / _folder_name(raw_format, path, files, settings)
            if folder.exists():
                return folder
            try:
                prepare(
                    raw_format, path if reads_folders else files, folder, **raw_format.options_for_files(files, options)
                )
            except UserError as error:
                if not other_flags or raw_format not in formats.BY_NAME.values():
                    raise
                advice = f"These are options of `litrig prepare {raw_format.name}`: run that first."
                raise UserError(f"{error} {advice}") from error
    return folder


def _option_content(raw_format: RawFormat, name: str, value: object) -> object:
    """Returns what stands for an option in a prepared folder's name: for a tokenizer or a file, its content."""
    if isinstance(value, Tokenizer):
        return value.definition
    if isinstance(value, ChatTemplate):
        return value.fingerprint
    if name in raw_format.file_options and value:
        if is_url(str(value)):
            return url_identity(str(value))
        require(Path(str(value)).is_file(), f"--data.{name} {value} does not exist.")
        return content_digest([Path(str(value))])
    return value


def _folder_name(raw_format: RawFormat, path: str, files: list[str], settings: Options) -> str:
    """Returns a digest of the data and the settings. Stored runs find their data by it, so it must not change."""
    content: object
    if is_url(path):
        content = url_identity(path)
        files = [content]
    else:
        content = content_digest([Path(name) for name in files])
    if raw_format.reads_file_names:
        content = [content, [Path(name).name for name in files]]
    return digest(json.dumps([content, settings], sort_keys=True, default=str).encode())[:12]


def training_folder(raw_format: RawFormat, data: Mapping[str, Any], store: Path, checkpoint: Checkpoint) -> Path | None:
    """Returns the folder under ``store`` that a checkpoint was trained on, if ``data`` names the same raw files."""
    recorded = (model_info(checkpoint).get("config", {}).get("data") or {}).get("init_args", {})
    names = ["path", *(name for name in raw_format.options if name in recorded)]
    if not all(_is_same_option(recorded.get(name), data.get(name)) for name in names):
        return None
    prepared_path = checkpoint.get("datamodule_hyper_parameters", {}).get("path")
    folder = store / Path(prepared_path).name if prepared_path else None
    return folder if folder and folder.is_dir() else None


def _is_same_option(recorded: object, given: object) -> bool:
    if isinstance(recorded, str) and isinstance(given, str) and is_url(given):
        return recorded == given or redact(recorded) == url_identity(given)
    return recorded == given
