"""GraphMERT, a masked language model of text and knowledge-graph triples.

MLM is masked language modelling, on the text. MNM is masked node modelling, on the triples' relations and tails.
:mod:`.nets.graphmert` explains the graphs and their batches.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from ..core.chain_graph import RANKED
from ..core.errors import UserError, require, require_positive
from ..core.lightning_internals import datamodule_of
from ..core.messages import warn
from ..core.run.checkpoint import Checkpoint, model_info, stamp
from ..core.steps import is_fitting
from ..core.tokenizer import IGNORE, Tokenizer
from ..core.triples import Extracted
from ..core.triples.encoding import TEXT_ROOTS, EncodedPassage, collate_passages, marker_ids
from ..core.triples.lexicon import HasLexicon, Lexicon
from .base import Batch, TrainingValues, check_heads
from .graph.extraction import extraction_losses, find_triples
from .graph.metrics import (
    COPY,
    FREQUENT,
    MODEL,
    GraphMetrics,
    Sums,
    graph_table,
    ranking_sums,
    sum_and_count,
    tail_groups,
)
from .graph.roberta import Roberta
from .graph.tails import likeliest_tails, tail_losses
from .graph.triple_metrics import THRESHOLDS, TripleMetrics
from .language.tokenized import TokenizedModule
from .nets.extraction_heads import ExtractionHeads
from .nets.graph_heads import GraphMERTNet
from .nets.graphmert import HGAT, DecayMask, GraphEncoder, SharedHGAT, is_root, take_rows
from .options import TrainingOptions


def _encoder_shape(
    pretrained: str | None, pretrained_shape: dict[str, Any] | None, given: Mapping[str, int | None], vocab_size: int
) -> dict[str, Any]:
    """Returns the encoder's sizes: the pretrained model's if there is one, else those given or the paper's."""
    shape = pretrained_shape
    if not shape:
        width = given["width"] or 512
        shape = {
            "layers": given["layers"] or 12,
            "heads": given["heads"] or 8,
            "width": width,
            "inner": given["inner"] or 4 * width,
            "vocab_size": vocab_size,
            "eps": 1e-5,
        }
    for name, value in given.items():
        require(value in (None, shape[name]), f"{pretrained} has {name} {shape[name]}. Give --model.{name} null.")
    require(vocab_size <= shape["vocab_size"], f"The data is not of {pretrained}'s tokenizer. Prepare it with that.")
    check_heads(shape["width"], shape["heads"], rotary=False)
    return shape


class GraphMERT(TokenizedModule):
    """An encoder of text and its knowledge graph, trained to fill in both. Batches are those of ``ChainGraphs``.

    Args:
        pretrained: Start from this BERT or RoBERTa-family model, by Hub name or folder. It decides the shape.
        layers: Number of blocks; 12 by default.
        heads: Attention heads in a block; 8 by default.
        width: Size of the residual stream; 512 by default.
        inner: Hidden size of the feed-forward layers; 4 x width by default.
        dropout: Dropout on embeddings and on each sublayer's output.
        hgat: Fuse each leaf with its head's tokens through H-GAT, a graph attention layer.
        hgat_dropout: Dropout on H-GAT's output.
        decay: Multiply attention's logits by a mask that decays with the distance in the graph.
        decay_rate: The base of that decay.
        mlm_weight: The loss is mlm_weight x the text's loss (MLM) + (1 - mlm_weight) x the triples' loss (MNM).
        span_boundary: Add SpanBERT's boundary loss to MLM.
        copy_from_text: Let a predicted tail copy tokens from the text, as well as take them from the vocabulary.
        vocab_size: Number of token ids. The command line takes this and the next two from the data.
        relations: The relations' names.
        mnm: What the data hides of a triple: its relation, its tail, or both.
        pretrained_shape: Filled in from the pretrained model, so that a checkpoint reloads without it.
        hgat_shared: Give H-GAT one matrix, which each relation scales, in place of a matrix for each relation.
        extraction: Add the heads that find whole triples in a text. The command line takes it from --data.extract.
        extraction_weight: Their losses are added to the loss, times this.
    """

    raw_data = "graphs"
    inference_verb = "complete"
    usage_example = "litrig complete FOLDER --text TEXT --head WORD --relation NAME"
    architecture_settings = ("heads", "relations", "decay_rate")
    tunable_settings = (*TokenizedModule.tunable_settings, "mlm_weight", "hgat_dropout", "extraction_weight")
    optional_weights = ("net.extraction.",)
    net: GraphMERTNet
    #: What the training split showed of names. Data that was prepared without passages has none.
    lexicon: Lexicon | None = None

    def __init__(
        self,
        pretrained: str | None = None,
        layers: int | None = None,
        heads: int | None = None,
        width: int | None = None,
        inner: int | None = None,
        dropout: float = 0.1,
        hgat: bool = True,
        hgat_dropout: float = 0.3,
        decay: bool = True,
        decay_rate: float = 0.6,
        mlm_weight: float = 0.6,
        span_boundary: bool = False,
        copy_from_text: bool = True,
        vocab_size: int | None = None,
        relations: Sequence[str] | None = None,
        mnm: Literal["relation", "tail", "both"] | None = None,
        pretrained_shape: dict[str, Any] | None = None,
        hgat_shared: bool = False,
        extraction: bool | None = None,
        extraction_weight: float = 1.0,
        **kwargs: Unpack[TrainingOptions],
    ) -> None:
        super().__init__(**kwargs)
        if vocab_size is None or not relations or mnm not in ("relation", "tail", "both"):
            raise UserError("GraphMERT needs vocab_size, relations and mnm: pass **datamodule.model_settings.")
        require(0 <= mlm_weight <= 1, "--model.mlm_weight must be between 0 and 1.")
        require(0 < decay_rate <= 1, "--model.decay_rate must be above 0 and at most 1.")
        require(0 <= hgat_dropout < 1, "--model.hgat_dropout must be at least 0 and below 1.")
        require_positive("model.", extraction_weight=extraction_weight)
        given = {"layers": layers, "heads": heads, "width": width, "inner": inner}
        require_positive("model.", vocab_size=vocab_size, **given)
        # With a pretrained_shape the weights come from a checkpoint, so the pretrained model is not needed.
        roberta = Roberta(str(pretrained)) if pretrained and not pretrained_shape else None
        shape = _encoder_shape(pretrained, roberta.shape if roberta else pretrained_shape, given, vocab_size)
        self.relations = list(relations)
        self.hparams.update(pretrained=pretrained and str(pretrained), relations=self.relations)
        self.hparams.update({name: shape[name] for name in given})
        self.hparams["pretrained_shape"] = shape if pretrained else None

        relation_ids = len(relations) + 1  # the last id stands for a masked relation
        encoder = GraphEncoder(
            relations=relation_ids,
            hgat=(SharedHGAT if hgat_shared else HGAT)(relation_ids, shape["width"], hgat_dropout) if hgat else None,
            # The full mask would ruin pretrained attention, so the gate that blends it in then starts at 0.
            decay=DecayMask(decay_rate, gate=0.0 if pretrained else 1.0) if decay else None,
            dropout=dropout,
            recompute=self.hparams["activation_checkpointing"],
            **shape,
        )
        self.net = GraphMERTNet(
            encoder,
            relations=None if mnm == "tail" else len(relations),
            tails=mnm != "relation",
            copy=copy_from_text,
            boundaries=span_boundary,
            eps=shape["eps"],
            extraction=ExtractionHeads(shape["width"], len(relations), dropout, shape["eps"]) if extraction else None,
        )
        if roberta:
            roberta.copy_into(self.net)
            self.tokenizer = Tokenizer.find(roberta.name)
        self._loss_shares = {
            "mlm_loss": mlm_weight,
            "boundary_loss": mlm_weight,
            "relation_loss": 1 - mlm_weight,
            "tail_loss": 1 - mlm_weight,
            "mention_loss": extraction_weight,
            "pair_loss": extraction_weight,
        }
        self.split_metrics = GraphMetrics(len(relations), self._loss_shares)
        self.triple_metrics = TripleMetrics()

    @classmethod
    def complete_arguments(
        cls, model: MutableMapping[str, Any], data: MutableMapping[str, Any], saved: Mapping[str, Any]
    ) -> None:
        """Gives the data the pretrained model's tokenizer, and spares a run that has begun from downloading it."""
        pretrained = model.get("pretrained")
        if not pretrained:
            return
        if "tokenizer" in data:
            data["tokenizer"] = data["tokenizer"] or pretrained
        if saved.get("pretrained") == pretrained:
            model["pretrained_shape"] = saved["pretrained_shape"]
        elif not saved:
            # A shape copied from another run's config would keep the pretrained weights from being loaded.
            model["pretrained_shape"] = None

    def output_heads(self) -> list[nn.Module]:
        heads = [self.net.relation_head, self.net.tail_head.choice if self.net.tail_head else None]
        extraction = self.net.extraction.modules() if self.net.extraction else ()
        return [head for head in (*heads, *extraction) if head is not None]

    def evaluation_metrics(self) -> list[Metric]:
        return [self.split_metrics, self.triple_metrics] if self.net.extraction else [self.split_metrics]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = self._data_settings()
        require(
            data.get("relations", self.relations) == self.relations,
            f"The data has the relations {data.get('relations')}, and the model {self.relations}. "
            f"Prepare it with --relations {','.join(self.relations)}.",
        )
        mnm = self.hparams["mnm"]
        require(data.get("mnm", mnm) == mnm, f"The model's mnm is {mnm}, and the data's is not. Give --data.mnm {mnm}.")
        extracts = self.net.extraction is not None
        require(
            not data or stage == "predict" or data.get("extraction", False) == extracts,
            f"The model {'has' if extracts else 'lacks'} extraction heads. "
            f"Give --data.extract {str(extracts).lower()}.",
        )
        datamodule = datamodule_of(self.trainer)
        if stage == "fit" and isinstance(datamodule, HasLexicon):
            self.lexicon = datamodule.lexicon

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.lexicon:
            stamp(checkpoint, self).update({"lexicon": self.lexicon.record, "threshold": self.threshold})

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_load_checkpoint(checkpoint)
        info = model_info(checkpoint)
        if "lexicon" in info:
            self.lexicon = Lexicon(info["lexicon"])
            self.triple_metrics.threshold = info["threshold"]

    @property
    def can_extract(self) -> bool:
        return bool(self.net.extraction and self.lexicon and self.tokenizer)

    @property
    def reads_code(self) -> bool:
        return bool(self.lexicon and self.lexicon.is_code)

    @property
    def threshold(self) -> float:
        """The least probability of an extracted triple. Each validation of a fit chooses it anew."""
        return self.triple_metrics.threshold

    def extract(
        self, texts: Sequence[str], threshold: float | None = None, as_written: bool = False
    ) -> list[list[Extracted]]:
        """Returns the triples of each text, likeliest first. The texts are one batch, of up to 126 tokens each.

        Heads and tails get the names that the training graph would give them, unless ``as_written``.
        """
        if not (self.net.extraction and self.lexicon and self.tokenizer):
            raise UserError("This model cannot extract triples. Train it on ChainGraphs with --data.extract true.")
        require(not isinstance(texts, str), "Give extract a list of texts, and not one string.")
        if not texts:
            return []
        passages = [EncodedPassage(text, self.tokenizer) for text in texts]
        require(
            all(passage.is_whole for passage in passages),
            f"A text has more than {TEXT_ROOTS} tokens. Cut it, or use litrig.workflows.extract, which does.",
        )
        return self._find_triples(passages, self.threshold if threshold is None else threshold, as_written)

    def _find_triples(
        self, passages: Sequence[EncodedPassage], threshold: float, as_written: bool = False
    ) -> list[list[Extracted]]:
        assert self.lexicon is not None
        batch = {name: torch.from_numpy(values).to(self.device) for name, values in collate_passages(passages).items()}
        return find_triples(self.net, passages, batch, self._mask_token, self.lexicon, threshold, as_written)

    @cached_property
    def _mask_token(self) -> int:
        if self.tokenizer is None:
            raise UserError("Extraction needs the data's tokenizer. Give the Trainer a ChainGraphs as its datamodule.")
        return marker_ids(self.tokenizer).mask

    def compile_training(self) -> None:
        """Compiles the blocks, which share one graph. The shapes and the Python around them vary with the data."""
        for block in self.net.encoder.blocks:
            block.compile(dynamic=True)

    def forward(self, batch: Batch) -> Tensor:
        """Returns the encoder's states (rows, width), one for each token of the batch's texts and tails."""
        return self.net(batch)

    def _score(self, states: Tensor, batch: Batch) -> tuple[Sums, Tensor | None]:
        """Returns each loss and accuracy as a sum and a count, and the predicted ids of the masked relations."""
        net = self.net
        tokens = batch["mlm_targets"]
        logits = net.vocabulary_logits(net.token_head(take_rows(states, batch["mlm_rows"])))
        sums = {
            "mlm_loss": sum_and_count(F.cross_entropy(logits, tokens, reduction="none")),
            "token_accuracy": sum_and_count(logits.argmax(-1) == tokens),
        }
        if net.boundary_head is not None:
            logits = net.vocabulary_logits(net.boundary_head(take_rows(states, batch["borders"]), batch["span_places"]))
            sums["boundary_loss"] = sum_and_count(F.cross_entropy(logits, tokens, reduction="none"))
        predicted_relations = None
        if net.relation_head is not None:
            relations = batch["relation_targets"]
            logits = net.relation_head(take_rows(states, batch["relation_rows"]))
            predicted_relations = logits.argmax(-1)
            sums["relation_loss"] = sum_and_count(F.cross_entropy(logits.float(), relations, reduction="none"))
            sums["relation_accuracy"] = sum_and_count(predicted_relations == relations)
        if net.tail_head is not None:
            losses = tail_losses(net, net.masked_tails(states, batch), batch["tail_targets"])
            sums["tail_loss"] = sum_and_count(losses, count=(batch["tail_targets"] != IGNORE).sum())
        if net.extraction is not None:
            of_passages = extraction_losses(net, batch, self._mask_token)
            sums |= {name: sum_and_count(losses) for name, losses in of_passages.items()}
        return sums, predicted_relations

    def count_targets(self, batch: Batch) -> dict[str, Tensor]:
        tokens = torch.ones_like(batch["mlm_targets"]).sum()
        counts = {
            "mlm_loss": tokens,
            "boundary_loss": tokens,
            "relation_loss": torch.ones_like(batch["relation_targets"]).sum(),
            "tail_loss": (batch["tail_targets"] != IGNORE).sum(),
        }
        if "passage_tokens" in batch:
            counts["mention_loss"] = counts["pair_loss"] = torch.ones_like(batch["passage_tokens"][:, 0]).sum()
        return counts

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        sums, _ = self._score(self.net(batch), batch)
        means = {name: total / count.clamp_min(1) for name, (total, count) in sums.items()}
        weights = self.loss_weights(batch)
        terms = [share * means[name] * weights[name] for name, share in self._loss_shares.items() if name in means]
        values: dict[str, Tensor | tuple[Tensor, Tensor]] = {"loss": torch.stack(terms).sum()}
        if logged:
            values |= {name: (means[name], count) for name, (_, count) in sums.items()}
        return values

    def likeliest_tails(self, states: Tensor, batch: Batch, count: int = RANKED) -> tuple[Tensor, Tensor]:
        """Returns the ``count`` likeliest completions of each masked tail, best first.

        They come as tokens (tails, count, 7), padded with -100, and probabilities (tails, count).
        """
        special_ids = self.tokenizer.special if self.tokenizer else []
        # A pretrained model may have more embeddings than its tokenizer has tokens.
        unused_ids = range(self.hparams["vocab_size"], len(self.net.token_bias))
        return likeliest_tails(self.net, self.net.masked_tails(states, batch), [*special_ids, *unused_ids], count)

    def _tail_ranks(self, states: Tensor, batch: Batch) -> Tensor:
        """Returns each true tail's rank (tails,) among the likeliest, counted from 1, or 0 if it is not among them."""
        candidates, _ = self.likeliest_tails(states, batch)
        is_match = (candidates == batch["tail_targets"][:, None]).all(-1)
        return (is_match.long().argmax(1) + 1) * is_match.any(1)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Scores the model, and beside it the baselines, whose answers come with the batch."""
        states = self.net(batch)
        sums, predicted_relations = self._score(states, batch)
        sums[f"{FREQUENT}token_accuracy"] = sum_and_count(batch["mlm_targets"] == batch["frequent_token"])
        if self.net.tail_head is not None:
            ranks = {
                MODEL: self._tail_ranks(states, batch),
                FREQUENT: batch["frequent_ranks"],
                COPY: batch["copy_ranks"],
            }
            for group, members in tail_groups(batch, self.lexicon).items():
                for predictor, its_ranks in ranks.items():
                    sums |= ranking_sums(group + predictor, its_ranks[members])
        if self.net.extraction and self.lexicon and self.tokenizer:
            passages: Any = batch["passages"]
            encoded = [EncodedPassage(passage.text, self.tokenizer) for passage in passages]
            self.triple_metrics.update(passages, self._find_triples(encoded, THRESHOLDS[0]), self.lexicon)
        if predicted_relations is None:
            self.split_metrics.update(sums)
            return
        relations = batch["relation_targets"]
        most_frequent = batch["frequent_relation"].expand_as(relations)
        sums[f"{FREQUENT}relation_accuracy"] = sum_and_count(relations == most_frequent)
        self.split_metrics.update(sums, relations, {MODEL: predicted_relations, FREQUENT: most_frequent})

    def on_validation_epoch_end(self) -> None:
        masked_no_triple = self.split_metrics.compute().keys().isdisjoint(("relation_loss", "tail_loss"))
        if masked_no_triple and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            warn(
                "Validation hid no relation and no tail, so val/loss is of the text alone, and looks better than it "
                "is. Give more triples, or hold out a larger share."
            )
        if self.net.extraction and is_fitting(self.trainer) and not self.trainer.sanity_checking:
            self.triple_metrics.choose_threshold()
        super().on_validation_epoch_end()

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Returns each graph's ``index``, ``source``, ``line`` and ``embedding``, the mean state of its text."""
        grid = batch["grid"]
        is_text = is_root(grid, batch["slots"])[..., None]
        embeddings = (take_rows(self.net(batch), grid) * is_text).sum(1) / is_text.sum(1)
        labels = {name: batch[name] for name in ("index", "source", "line") if name in batch}
        return {**labels, "embedding": embeddings}

    describe_metrics = staticmethod(graph_table)
