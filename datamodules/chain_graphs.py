"""GraphMERT's DataModule."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningDataModule

from ..core.errors import require, require_positive
from ..core.raw_data import RawFormat
from ..core.run.checkpoint import SplitSizes
from ..core.steps import is_fitting
from ..core.tokenizer import Tokenizer
from ..core.triples.lexicon import Lexicon
from .graphs.augmentation import Joiner, NameSwapper, joined
from .graphs.baselines import Baselines
from .graphs.masks import Arrays, Hidden, Masker, join, shuffled
from .graphs.passages import PassageStore, passage_batch
from .graphs.store import Graph, GraphStore
from .loader import EvalLoader, TrainLoader
from .loading.order import Draw
from .prepare import formats
from .tokens.layouts import no_split


class MaskedGraphs:
    """Masks the graphs of one split, and collates them into batches.

    A graph's masks follow from its seed, which outside training is the same at every pass.

    Args:
        store: The prepared folder.
        split: train, val or test.
        masker: Chooses the tokens and triples to hide.
        baselines: If given, a batch also says how well guessing by frequency does.
        sources: The names of the source files. If given, a batch also says where each graph is from.
        passages: If given, a batch also has each hidden tail's head, and whether the tail stands in the text.
    """

    def __init__(
        self,
        store: GraphStore,
        split: str,
        masker: Masker,
        baselines: Baselines | None = None,
        sources: list[str] | None = None,
        passages: PassageStore | None = None,
    ) -> None:
        self.store = store
        self.masker = masker
        self.baselines = baselines
        self.sources = sources
        self.passages = passages
        #: The split's graphs, by their numbers in the store.
        self.numbers = store.numbers(split)
        require(len(self), no_split(store.folder, split))

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the data and its masking. A run resumes only while this stays the same."""
        rates = self.masker.token_rate, self.masker.relation_rate, self.masker.tail_rate
        return f"{len(self)} graphs, content {self.store.digest}, masked at {rates}"

    def require_unchanged(self) -> None:
        """Raises a UserError if the store no longer has the content that the fingerprint names."""
        self.store.require_unchanged()
        if self.passages:
            self.passages.files.require_unchanged()

    def _mask(self, number: int, stored: Graph, random: np.random.Generator) -> Arrays:
        graph = shuffled(stored, random)
        hidden = self.masker.choose(graph, random)
        arrays = self.masker.lay_out(graph, hidden, len(self.store.meta["relations"]))
        if self.baselines:
            arrays |= self.baselines.ranks(graph, hidden)
        if self.baselines and self.passages:
            leaves = np.array(self.passages.read([number])[0].leaves, dtype=np.int64).reshape(-1, 2)
            heads, in_text = leaves[graph.order][hidden.tails].T
            arrays |= {"tail_heads": heads, "tails_in_text": in_text.astype(bool)}
        return arrays

    def make_batch(self, draw: Draw) -> dict[str, Any]:
        numbers = self.numbers[draw.indices]
        drawn = zip(numbers, self.store.graphs(numbers), map(np.random.default_rng, draw.seeds), strict=True)
        return self._collate([self._mask(number, graph, random) for number, graph, random in drawn], numbers)

    def _collate(self, graphs: list[Arrays], numbers: np.ndarray) -> dict[str, Any]:
        batch: dict[str, Any] = {name: torch.from_numpy(values) for name, values in join(graphs).items()}
        if self.baselines:
            batch |= {f"frequent_{name}": torch.tensor(self.baselines.counts[name]) for name in ("token", "relation")}
        if self.sources:
            records = self.store.arrays["graphs"][numbers]
            batch["index"] = torch.from_numpy(numbers)
            batch["line"] = records["line"].tolist()
            batch["source"] = [self.sources[source] for source in records["source"]]
        return batch


class ExtractionGraphs(MaskedGraphs):
    """Adds each graph's passage to a batch, with the mentions and the triples to be found in it.

    Args:
        tokenizer: The prepared folder's.
        masked_share: The share of the graphs that are also in the batch as masked graphs.
        swapper: If given, it swaps names in the passages. If not, a batch also has them as they are, to score against.
        joiner: If given, it makes paragraphs of the passages.
    """

    def __init__(
        self,
        store: GraphStore,
        split: str,
        masker: Masker,
        baselines: Baselines | None,
        passages: PassageStore,
        tokenizer: Tokenizer,
        masked_share: float = 1.0,
        swapper: NameSwapper | None = None,
        joiner: Joiner | None = None,
    ) -> None:
        super().__init__(store, split, masker, baselines, passages=passages)
        self.passages: PassageStore = passages
        self.tokenizer = tokenizer
        self.masked_share = masked_share
        self.swapper = swapper
        self.joiner = joiner

    @cached_property
    def fingerprint(self) -> str:
        rates = self.masked_share, self.swapper and self.swapper.rate, self.joiner and self.joiner.rate
        return f"{super().fingerprint}, passages {self.passages.files.digest} at {rates}"

    def make_batch(self, draw: Draw) -> dict[str, Any]:
        numbers = self.numbers[draw.indices]
        graphs = self.store.graphs(numbers)
        masked, passages = [], []
        for number, graph, stored, seed in zip(numbers, graphs, self.passages.read(numbers), draw.seeds, strict=True):
            random = np.random.default_rng(seed)
            if random.random() < self.masked_share:
                masked.append(self._mask(number, graph, random))
            paragraph = self.joiner.paragraph(number, stored.passage, random) if self.joiner else [stored.passage]
            passages.append(joined([self.swapper.swap(one, random) if self.swapper else one for one in paragraph]))
        if not masked:
            # Every weight then still gets a gradient, of zero, which DDP needs.
            none = np.zeros(len(graphs[0].tails), dtype=bool)
            nothing = Hidden(graphs[0].roots, np.zeros((0, 2), dtype=np.int64), none, none)
            masked.append(self.masker.lay_out(shuffled(graphs[0], random), nothing, len(self.store.meta["relations"])))
        batch = self._collate(masked, numbers)
        batch |= {name: torch.from_numpy(values) for name, values in passage_batch(passages, self.tokenizer).items()}
        return batch if self.swapper else batch | {"passages": passages}


class ChainGraphs(LightningDataModule):
    """Reads text with its triples, as chain graphs of 128 roots with 7 leaves each.

    docs/graph-data.md lists a batch's keys.

    Args:
        path: A folder that prepare graphs made. On the command line also Python source, sentences or text with
            triples, or .pt files, which are prepared into the run folder.
        batch_size: Graphs in a micro-batch on one rank.
        num_workers: Loader processes.
        mnm: What is hidden of a triple, for the model to predict: its relation, its tail, or either of them.
        mlm_rate: The share of the text's tokens that is masked.
        mnm_rate: The share of the relations, and of the tails, that is hidden.
        fit_val_graphs: Validation during fit scores a fixed sample of this many graphs; validate scores all.
        triples: For raw text: a CSV or JSON Lines file of head, relation and tail.
        tokenizer: For raw files: bpe, a tokenizer file or a Hub name. By default the pretrained model's, else bpe.
        vocab_size: For raw files: the most tokens that bpe may have.
        val_fraction: For raw files: the share held out for validation.
        test_fraction: For raw files: the share held out for testing.
        encoding: For raw text and triples: their encoding.
        text_field: For raw JSON Lines or Parquet: the field with the text. By default text; for sentences also sent.
        graph_rules: For raw files: the version of the rules that prepare them. By default a run's own, else the newest.
        extract: Also train the model to find whole triples in a text, for the extract verb.
        swap_rate: With extract: the share of the names in a training text that are swapped for others. Code keeps its.
        masked_share: With extract: the share of the training graphs that are also masked, for MLM and MNM.
        join_rate: With extract: the chance that another training text follows one, as in a paragraph. Not in code.
    """

    raw_formats: Sequence[RawFormat] = (formats.GRAPHS,)

    def __init__(
        self,
        path: str,
        batch_size: int = 32,
        num_workers: int = 0,
        mnm: Literal["relation", "tail", "both"] = "both",
        mlm_rate: float = 0.15,
        mnm_rate: float = 0.15,
        fit_val_graphs: int = 1024,
        triples: str | None = None,
        tokenizer: str | None = None,
        vocab_size: int | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.0,
        encoding: str = "utf-8",
        text_field: str | None = None,
        graph_rules: Literal[1, 2] | None = None,
        extract: bool = False,
        swap_rate: float = 0.5,
        masked_share: float = 0.25,
        join_rate: float = 0.4,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        # A Path among the hyperparameters would save, then fail to load.
        self.hparams.update(path=str(path), triples=triples and str(triples), tokenizer=tokenizer and str(tokenizer))
        require_positive("data.", batch_size=batch_size, fit_val_graphs=fit_val_graphs)
        require(mnm in ("relation", "tail", "both"), "--data.mnm must be relation, tail or both.")
        for name, rate in {"mlm_rate": mlm_rate, "mnm_rate": mnm_rate}.items():
            require(0 <= rate <= 0.5, f"--data.{name} must be from 0 to 0.5, not {rate}.")
        for name, rate in {"swap_rate": swap_rate, "masked_share": masked_share, "join_rate": join_rate}.items():
            require(0 <= rate <= 1, f"--data.{name} must be from 0 to 1, not {rate}.")
        self.batch_size = batch_size
        self.num_workers = num_workers

        self.store = GraphStore(Path(path).expanduser())
        meta = self.store.meta
        self.split_sizes = SplitSizes(corpus=list(meta["records"].values()), train=meta["graphs"].get("train", 0))
        #: Another name for ``split_sizes``.
        self.division = self.split_sizes
        self.tokenizer = Tokenizer.find(str(self.store.folder))
        # As products, so that a rate keeps its type, which shows in the fingerprint of stored runs.
        relation_rate = mnm_rate * (mnm != "tail")
        tail_rate = mnm_rate * (mnm != "relation")
        self.masker = Masker(self.tokenizer, mlm_rate, relation_rate, tail_rate)
        has_passages = meta.get("passages", False)
        require(
            has_passages or not extract,
            "--data.extract needs the text of each graph, which .pt files and folders of graph rules 1 lack. "
            "Give --data.path the text or the source, in a new run, or prepare it again.",
        )
        self.passages = PassageStore(self.store.folder, meta["records"]["graphs"]) if has_passages else None
        self.lexicon = Lexicon(self.store.read("lexicon.json")) if has_passages else None

    @property
    def model_settings(self) -> dict[str, Any]:
        """The model's arguments that the data decides: ``GraphMERT(**datamodule.model_settings)``."""
        relations = self.store.meta["relations"]
        settings = {"vocab_size": self.tokenizer.vocab_size, "relations": relations, "mnm": self.hparams["mnm"]}
        return settings | {"extraction": True} if self.hparams["extract"] else settings

    def count_batch(self, batch: dict[str, Any]) -> tuple[int, int]:
        """Returns the number of graphs and of tokens in a batch, for telemetry's rates."""
        if "passage_tokens" in batch:
            return len(batch["passage_tokens"]), len(batch["tokens"]) + int((batch["passage_tokens"] >= 0).sum())
        return len(batch["grid"]), len(batch["tokens"])

    def graphs(self, split: str) -> MaskedGraphs:
        """Returns the dataset of the train, val or test split."""
        baselines = None if split == "train" else Baselines(self.store.read("counts.json"), self.tokenizer)
        if not (self.hparams["extract"] and self.passages and self.lexicon):
            is_text = self.lexicon and not self.lexicon.is_code
            return MaskedGraphs(self.store, split, self.masker, baselines, passages=self.passages if is_text else None)
        arguments = self.store, split, self.masker, baselines, self.passages, self.tokenizer
        if split != "train":
            return ExtractionGraphs(*arguments)
        swapper = NameSwapper(
            self.store.read("mentions.json"), 0 if self.lexicon.is_code else self.hparams["swap_rate"]
        )
        joiner = None
        if not self.lexicon.is_code:
            lengths = np.diff(self.store.arrays["graphs"]["roots"].astype(np.int64), prepend=0) - 2
            joiner = Joiner(self.passages, self.store.numbers(split), lengths, self.hparams["join_rate"])
        return ExtractionGraphs(*arguments, self.hparams["masked_share"], swapper, joiner)

    def train_dataloader(self) -> TrainLoader:
        return TrainLoader(self.graphs("train"), self.trainer, self.batch_size, self.num_workers)

    def val_dataloader(self) -> EvalLoader:
        limit = self.hparams["fit_val_graphs"] if is_fitting(self.trainer) else None
        return self._eval_loader(self.graphs("val"), limit)

    def test_dataloader(self) -> EvalLoader:
        return self._eval_loader(self.graphs("test"))

    def predict_dataloader(self) -> EvalLoader:
        """Returns every graph of every split, with nothing hidden."""
        graphs = MaskedGraphs(self.store, "train", Masker(self.tokenizer), sources=self.store.read("sources.json"))
        graphs.numbers = np.arange(self.store.meta["records"]["graphs"])
        return self._eval_loader(graphs)

    def _eval_loader(self, graphs: MaskedGraphs, limit: int | None = None) -> EvalLoader:
        return EvalLoader(graphs, self.trainer, self.batch_size, self.num_workers, limit=limit)
