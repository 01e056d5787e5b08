"""GraphMERT."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..core.chain_graph import RANKED
from ..core.datamodule import from_datamodule
from ..core.errors import UserError, require, require_positive
from ..core.messages import warn
from ..core.tokenizer import IGNORE, Tokenizer
from .base import Batch, TrainingValues, check_heads
from .graph.metrics import GraphMetrics, Sums, graph_table, ranking_sums, summed
from .graph.roberta import Roberta
from .graph.tails import likeliest_tails, tail_losses
from .language.tokenized import TokenizedModule
from .nets.graph_heads import GraphMERTNet
from .nets.graphmert import HGAT, DecayMask, GraphEncoder, is_root, take_rows


class GraphMERT(TokenizedModule):
    """An encoder of text and its knowledge graph, trained to fill in both. Batches are those of ``ChainGraphs``.

    Args:
        pretrained: Start from this RoBERTa-family model, by Hub name or folder. It decides the shape.
        layers: Number of blocks; 12 by default.
        heads: Attention heads in a block; 8 by default.
        width: Size of the residual stream; 512 by default.
        inner: Hidden size of the feed-forward layers; 4 x width by default.
        dropout: Dropout on embeddings and on each sublayer's output.
        hgat: Fuse each leaf with its head's tokens through H-GAT.
        hgat_dropout: Dropout on H-GAT's output.
        decay: Multiply attention's logits by a mask that decays with the distance in the graph.
        decay_rate: The base of that decay.
        mlm_weight: The loss is this times MLM, plus the rest of 1 times MNM.
        span_boundary: Add SpanBERT's boundary loss to MLM.
        copy_from_text: Let a predicted tail copy tokens from the text, as well as take them from the vocabulary.
        vocab_size: Number of token ids. The command line takes this and the next two from the data.
        relations: The relations' names.
        mnm: What the data hides of a triple: its relation, its tail, or both.
        pretrained_shape: Filled in from the pretrained model, so that a checkpoint reloads without it.
    """

    raw_data = "graphs"
    architecture_settings = ("heads", "relations", "decay_rate")
    tunable_settings = (*TokenizedModule.tunable_settings, "mlm_weight", "hgat_dropout")
    net: GraphMERTNet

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if vocab_size is None or not relations or mnm not in ("relation", "tail", "both"):
            raise UserError("GraphMERT needs vocab_size, relations and mnm: pass **datamodule.model_settings.")
        require(0 <= mlm_weight <= 1, "--model.mlm_weight must be between 0 and 1.")
        require(0 < decay_rate <= 1, "--model.decay_rate must be above 0 and at most 1.")
        require(0 <= hgat_dropout < 1, "--model.hgat_dropout must be at least 0 and below 1.")
        given = {"layers": layers, "heads": heads, "width": width, "inner": inner}
        require_positive("model.", vocab_size=vocab_size, **given)
        source = Roberta(str(pretrained)) if pretrained and not pretrained_shape else None
        shape = source.shape if source else pretrained_shape
        if not shape:
            shape = {"layers": layers or 12, "heads": heads or 8, "width": width or 512}
            shape |= {"inner": inner or 4 * shape["width"], "vocab_size": vocab_size, "eps": 1e-5}
        for name, value in given.items():
            require(value in (None, shape[name]), f"{pretrained} has {name} {shape[name]}. Give --model.{name} null.")
        require(
            vocab_size <= shape["vocab_size"], f"The data is not of {pretrained}'s tokenizer. Prepare it with that."
        )
        check_heads(shape["width"], shape["heads"], rotary=False)
        self.relations = list(relations)
        self.hparams.update(pretrained=pretrained and str(pretrained), relations=self.relations)
        self.hparams.update({name: shape[name] for name in given})
        self.hparams["pretrained_shape"] = shape if pretrained else None

        encoder = GraphEncoder(
            relations=len(relations) + 1,
            hgat=HGAT(len(relations) + 1, shape["width"], hgat_dropout) if hgat else None,
            # Pretrained attention does not survive the mask, so its gate then opens from nothing.
            decay=DecayMask(decay_rate, gate=0.0 if pretrained else 1.0) if decay else None,
            dropout=dropout,
            recompute=self.hparams["activation_checkpointing"],
            **shape,
        )
        hidden_relations = None if mnm == "tail" else len(relations)
        self.net = GraphMERTNet(
            encoder, hidden_relations, mnm != "relation", copy_from_text, span_boundary, shape["eps"]
        )
        if source:
            source.copy_into(self.net)
            self.tokenizer = Tokenizer.find(source.name)
        self._weights = dict.fromkeys(("mlm_loss", "boundary_loss"), mlm_weight)
        self._weights |= dict.fromkeys(("relation_loss", "tail_loss"), 1 - mlm_weight)
        self.split_metrics = GraphMetrics(len(relations), self._weights)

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
        heads = self.net.relation_head, self.net.tail_head and self.net.tail_head.choice
        return [head for head in heads if head is not None]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = from_datamodule(self.trainer, "model_settings", {})
        require(
            data.get("relations", self.relations) == self.relations,
            f"The data has the relations {data.get('relations')}, and the model {self.relations}. "
            f"Prepare it with --relations {','.join(self.relations)}.",
        )
        mnm = self.hparams["mnm"]
        require(data.get("mnm", mnm) == mnm, f"The model's mnm is {mnm}, and the data's is not. Give --data.mnm {mnm}.")

    def forward(self, batch: Batch) -> Tensor:
        """The states (slots, width) of a batch's live slots."""
        return self.net(batch)

    def _score(self, states: Tensor, batch: Batch) -> tuple[Sums, Tensor | None]:
        """Each loss and accuracy as a sum and a count, and the guesses at the hidden relations."""
        net, targets, guesses = self.net, batch["mlm_targets"], None
        logits = net.vocabulary_logits(net.token_head(take_rows(states, batch["mlm_rows"])))
        sums = {"mlm_loss": summed(F.cross_entropy(logits, targets, reduction="none"))}
        sums["token_accuracy"] = summed(logits.argmax(-1) == targets)
        if net.boundary_head is not None:
            logits = net.vocabulary_logits(net.boundary_head(take_rows(states, batch["borders"]), batch["span_places"]))
            sums["boundary_loss"] = summed(F.cross_entropy(logits, targets, reduction="none"))
        if net.relation_head is not None:
            logits, targets = net.relation_head(take_rows(states, batch["relation_rows"])), batch["relation_targets"]
            guesses = logits.argmax(-1)
            sums["relation_loss"] = summed(F.cross_entropy(logits.float(), targets, reduction="none"))
            sums["relation_accuracy"] = summed(guesses == targets)
        if net.tail_head is not None:
            losses = tail_losses(net, net.hidden_tails(states, batch), batch["tail_targets"])
            sums["tail_loss"] = summed(losses, (batch["tail_targets"] != IGNORE).sum())
        return sums, guesses

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        sums, _ = self._score(self.net(batch), batch)
        means = {name: (total / count.clamp_min(1), count) for name, (total, count) in sums.items()}
        loss = torch.stack([weight * means[name][0] for name, weight in self._weights.items() if name in means]).sum()
        return {"loss": loss, **(means if logged else {})}

    def likeliest_tails(self, states: Tensor, batch: Batch, count: int = RANKED) -> tuple[Tensor, Tensor]:
        """For each hidden tail: tokens (tails, count, 7), padded with -100, and probabilities (tails, count)."""
        special = self.tokenizer.special if self.tokenizer else []
        unused = range(self.hparams["vocab_size"], len(self.net.token_bias))
        return likeliest_tails(self.net, self.net.hidden_tails(states, batch), [*special, *unused], count)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        states = self.net(batch)
        scored, guesses = self._score(states, batch)
        sums = {**scored, "frequent/token_accuracy": summed(batch["mlm_targets"] == batch["frequent_token"])}
        if self.net.tail_head is not None:
            is_right = (self.likeliest_tails(states, batch)[0] == batch["tail_targets"][:, None]).all(-1)
            sums |= ranking_sums("", (is_right.long().argmax(1) + 1) * is_right.any(1))
            for rule in ("frequent", "copy"):
                sums |= ranking_sums(f"{rule}/", batch[f"{rule}_ranks"])
        if guesses is None:
            self.split_metrics.update(sums)
            return
        relations, frequent = batch["relation_targets"], batch["frequent_relation"].expand_as(guesses)
        sums["frequent/relation_accuracy"] = summed(relations == frequent)
        self.split_metrics.update(sums, relations, {"": guesses, "frequent/": frequent})

    def on_validation_epoch_end(self) -> None:
        hid_nothing = self.split_metrics.compute().keys().isdisjoint(("relation_loss", "tail_loss"))
        if hid_nothing and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            warn(
                "Validation hid no relation and no tail, so val/loss is of the text alone, and looks better than it "
                "is. Give more triples, or hold out a larger share."
            )
        super().on_validation_epoch_end()

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Each graph's ``index``, ``source`` and ``line``, and its ``embedding``: the mean state of its roots."""
        grid = batch["grid"]
        roots = is_root(grid, batch["slots"])[..., None]
        embeddings = (take_rows(self.net(batch), grid) * roots).sum(1) / roots.sum(1)
        return {**{name: batch[name] for name in ("index", "source", "line") if name in batch}, "embedding": embeddings}

    describe_metrics = staticmethod(graph_table)
